"""Reads workload traces."""
