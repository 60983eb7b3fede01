"""Learns workers' health, by probing them or by receiving their heartbeats."""
