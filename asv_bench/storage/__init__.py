"""Compression, checkpoints and `Disk`, each beside the plain way to do the same."""
