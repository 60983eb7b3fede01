"""The code that all backends for real clusters share. Each cluster adds only a `Driver`, which translates calls."""
