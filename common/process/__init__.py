"""Exit codes, this machine's hardware and child processes. Imports only `errors`."""
