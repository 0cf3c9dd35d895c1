"""Training, on PyTorch: the `train` extra."""
