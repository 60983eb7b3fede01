"""Wrappers around Hadoop's Java clients."""
