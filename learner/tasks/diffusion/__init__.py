"""The diffusion task. Imports no other task."""
