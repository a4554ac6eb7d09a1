"""Where logs go: the local record, the console, TensorBoard and W&B."""
