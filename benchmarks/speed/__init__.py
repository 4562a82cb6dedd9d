"""`make bench`: Skerry beside torchft's DiLoCo and plain DDP. docs/measurements.md has more."""
