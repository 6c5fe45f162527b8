"""Feeding a learner: prefetching, shared memory and Ray shards."""
