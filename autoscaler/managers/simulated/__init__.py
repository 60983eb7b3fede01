"""A backend whose nodes and containers exist only in memory."""
