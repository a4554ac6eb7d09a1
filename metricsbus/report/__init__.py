"""Reads a run's record back: into pandas, or into one HTML file."""
