"""The checkpoint format, which docs/checkpoint-format.md specifies. It knows no buffer."""
