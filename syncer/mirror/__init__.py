"""A copy of the run in a bucket: its format, its writer, and the way back."""
