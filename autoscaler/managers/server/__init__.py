"""The resource-manager gRPC server that every backend shares."""
