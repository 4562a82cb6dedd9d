"""Putting a run on machines that others schedule: SkyPilot, Slurm and Kubernetes."""
