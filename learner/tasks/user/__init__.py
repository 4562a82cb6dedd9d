"""The task that runs a user's `task_class`. Imports no other task."""
