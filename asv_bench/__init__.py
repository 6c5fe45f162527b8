"""Benchmarks: an asv suite, and a race against other replay libraries."""
