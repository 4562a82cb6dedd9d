"""All that Skerry assumes about the learners' optimizer."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class InnerOptimizer:
    state_bytes: int
    """For each parameter."""
    cold_steps: int
    """Steps over which a late joiner ramps its rate up, while its state is still empty."""
    is_isotropic: bool = False
    """Whether its steps have equal singular values, so that the outer step need not make them."""


ADAMW = InnerOptimizer(state_bytes=8, cold_steps=8)
OPTIMIZERS = {
    "adamw": ADAMW,
    "adamw_8bit": replace(ADAMW, state_bytes=2),
    "muon": replace(ADAMW, state_bytes=4, is_isotropic=True),
}
