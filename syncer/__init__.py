"""The syncer: it holds the merged weights and paces rounds. It imports no torch."""
