"""Enforces each container's memory limit, with a cgroup or by sampling."""
