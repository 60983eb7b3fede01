"""Runs one command for each input, for `autoscaler map`."""
