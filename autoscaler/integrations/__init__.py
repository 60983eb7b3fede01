"""Integrations with other systems. Each needs the package extra of the same name."""
