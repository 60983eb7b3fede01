"""Finds backends by kind, and reads their settings. It imports a backend's declaration, and never its libraries."""
