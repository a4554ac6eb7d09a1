"""Users' text: what a cell holds, what is redacted from it, and what a key may look like."""
