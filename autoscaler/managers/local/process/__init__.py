"""Starts, tracks and reaps containers' processes."""
