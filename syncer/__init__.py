"""The syncer holds the merged weights and paces rounds. Imports `common`, and never torch."""
