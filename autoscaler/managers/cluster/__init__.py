"""What the backends for real clusters share. Each cluster adds only a `Driver`, which translates."""
