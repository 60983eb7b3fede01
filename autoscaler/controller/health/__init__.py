"""Learns workers' health, by probing them."""
