"""Turns a run's events into one self-contained HTML page."""
