"""The recipe, a run's pinned files and its directory. May import `tensors`."""
