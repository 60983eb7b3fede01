"""A simulated cluster, and a deterministic simulator that runs the controller against it."""
