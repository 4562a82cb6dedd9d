"""What the syncer and the learners share: the recipe, the layout, codecs and formats."""

import os

# gRPC reads this once, on import. Its own log repeats, at length, what our errors say.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
