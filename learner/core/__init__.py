"""Every decision of a learner, with no I/O. Imports only plain values from `common`."""
