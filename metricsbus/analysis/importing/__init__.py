"""Makes a run from files of rollouts: those of a program that we know, or any table of them."""
