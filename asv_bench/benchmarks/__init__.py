"""The asv suite. Each `setup` calls its operation once, to keep compile time out."""
