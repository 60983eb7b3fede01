"""The loop around the core, and its link to a resource manager."""
