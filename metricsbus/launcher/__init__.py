"""Turns the bus on in a command whose script does not mention it."""
