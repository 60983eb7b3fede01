"""Chooses how much memory a container gets."""
