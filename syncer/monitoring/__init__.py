"""Status, events, metrics, trackers and the dashboard. May import `core`."""
