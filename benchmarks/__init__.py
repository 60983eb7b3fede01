"""Measures the pool beside the least that could do the same job. docs/benchmarks.md gives the method."""
