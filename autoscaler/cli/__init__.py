"""The `autoscaler` command."""
