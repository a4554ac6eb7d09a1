"""Makes a run from TRL's ``completions`` files or verl's dumps."""
