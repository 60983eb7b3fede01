"""Measures the pool against a floor: the least code that could do the same job. The manual gives the method."""
