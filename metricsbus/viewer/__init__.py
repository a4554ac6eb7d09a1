"""One page for reading runs, served live or written as a file."""
