"""Runs containers on Hadoop YARN, as an unmanaged application master."""
