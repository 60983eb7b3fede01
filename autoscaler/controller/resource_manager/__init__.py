"""The gRPC resource-manager client, which allocates and releases containers."""
