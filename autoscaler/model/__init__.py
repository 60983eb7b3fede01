"""The values that every layer shares: errors, events, status, limits and the resource-manager protocol's types."""
