"""Goes first on the ``PYTHONPATH`` of a launched command. Any Python may import these, so they need no package."""
