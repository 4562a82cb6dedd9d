"""The gRPC service and the process around it. May import the rest of the syncer."""
