"""Carries the calls of `Pool` and `Client` to a controller, in process or over gRPC."""
