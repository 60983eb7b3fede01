"""Every decision, as pure code: no I/O, clock, thread or global randomness."""
