"""Durable storage of the controller's state."""
