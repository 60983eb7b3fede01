"""Runs one command for each input, for `autoscaler map`."""

# Here and not with the database, so that other commands can recognize the folder without loading SQLite.
DATABASE_NAME = "map.db"
