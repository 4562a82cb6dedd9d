"""All that Skerry assumes about the learners' optimizer."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class InnerOptimizer:
    state_bytes: int
    """The optimizer's bytes for each parameter."""
    cold_steps: int
    """Steps over which a late joiner ramps its rate up, while its state is still empty."""
    is_isotropic: bool = False
    """Whether a step's singular values are equal already, so that the merge need not make them."""


ADAMW = InnerOptimizer(state_bytes=8, cold_steps=8)
OPTIMIZERS = {
    "adamw": ADAMW,
    "adamw_8bit": replace(ADAMW, state_bytes=2),
    "muon": replace(ADAMW, state_bytes=4, is_isotropic=True),
}
