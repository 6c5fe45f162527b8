"""Joins one storage, one view and one selector into a `ReplayBuffer`."""
