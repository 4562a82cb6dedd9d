"""The log, snapshots and recovery. May import `core` and `outer_step`."""
