"""Log-probs, losses, rewards and rollouts that report to whichever bus is listening."""
