"""A run on disk: its record of logs, and its store of every example. Nothing here imports torch."""
