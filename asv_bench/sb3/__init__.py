"""The buffers for Stable-Baselines3, beside its own."""
