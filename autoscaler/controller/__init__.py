"""The loop that runs the core, with its store, its health checks and its resource-manager client."""
