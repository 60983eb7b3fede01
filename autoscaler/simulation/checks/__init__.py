"""The properties that every simulated run must satisfy."""
