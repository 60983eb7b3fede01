"""The driver for Kubernetes: one bare pod for each container."""
