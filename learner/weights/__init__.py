"""Trainable tensors as fragments. May import `core`, `client` and `device`."""
