"""Hands batches from one thread to another: `StagingArea` and `prefetch`."""
