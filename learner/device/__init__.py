"""Ranks, data parallel, FSDP2, precision and memory. Imports only `common`."""
