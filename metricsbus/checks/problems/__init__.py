"""One file for each problem: what it is, the evidence that it takes, and what to do about it."""
