"""Runs on machines that others schedule. Imports only `common`."""
