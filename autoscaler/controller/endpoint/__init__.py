"""Where workers reach their pool, to report on themselves and to take tasks."""
