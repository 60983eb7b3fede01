"""Assigns containers to nodes, for the local and simulated backends."""
