"""The task interface and the tasks. May import neither `fleet` nor `training`."""
