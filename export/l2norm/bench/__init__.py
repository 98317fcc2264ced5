"""Timing that `l2norm bench`, the demo and the project's benchmarks share."""
