"""The races of ``python -m benchmarks``: what they are, how they are timed, and their tables."""
