"""The `skerry` command. May import every other package, and none imports it."""
