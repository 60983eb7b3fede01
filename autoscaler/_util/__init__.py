"""Helpers that know nothing of pools, for use by any layer."""
