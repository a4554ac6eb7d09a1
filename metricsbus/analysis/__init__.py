"""Questions asked of a stored run. Training never imports this."""
