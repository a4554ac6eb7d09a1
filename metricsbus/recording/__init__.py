"""Keeps a window's statistics and table rows on one rank, and merges them over all."""
