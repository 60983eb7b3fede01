"""Formats the commands' output."""
