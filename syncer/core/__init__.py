"""Every decision of the syncer, with no I/O. Imports only plain values from `common`."""
