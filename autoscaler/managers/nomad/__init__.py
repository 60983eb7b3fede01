"""The manager for Nomad."""
