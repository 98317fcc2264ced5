"""The implementations that are timed side by side, one module per framework.

Each module's `peers(workload, buffers)` yields those that can run the workload, each at its
best: the same threads, and writing into `buffers.out` wherever the framework allows it.
"""
