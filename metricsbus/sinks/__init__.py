"""Where logs go: the console, TensorBoard, W&B, Trackio and MLflow."""
