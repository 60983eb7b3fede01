"""Resource managers: one shared gRPC server, and a backend for each kind."""
