"""Code generated from `proto/autoscaler/v1` by `make proto`."""
