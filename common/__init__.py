"""What the syncer and the learners share. It imports no other package of Skerry, and no torch."""

import os

# gRPC reads these once. Its own log repeats, at length, what our errors say.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Its fork handlers can hang, or abort a DataLoader's worker. No forked child of ours uses gRPC.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
