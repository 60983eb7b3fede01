"""Simulated callers, workers, operators and faults, which drive a run."""
