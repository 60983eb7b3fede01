"""The backend that runs containers as processes on this machine."""
