"""Ends the processes that a dead manager left running."""
