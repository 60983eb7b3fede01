"""An elastic worker pool."""
