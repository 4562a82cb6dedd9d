"""The training loop, gradients and held-out loss. May import the rest of the learner."""
