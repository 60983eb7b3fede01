"""Resource managers: one shared gRPC front, and a backend for each kind."""
