"""`make bench`: Skerry beside torchft's DiLoCo and plain DDP. docs/speed.md has the method."""
