"""The gRPC code that the Control and ResourceManager services share: channels, servers, errors and messages."""
