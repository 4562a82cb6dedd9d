"""All that Skerry assumes about the learners' optimizer."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class InnerOptimizer:
    state_bytes: int
    """For each parameter."""
    step_size: float
    """How far one step moves a weight, in the root mean square, at a learning rate of 1."""
    cold_steps: int
    """Steps over which a late joiner ramps its rate up, while its state is still empty."""
    noise_exponent: float
    """The mean of n learners' steps on noisy gradients is shorter than one by n to this power."""
    is_isotropic: bool = False
    """Whether its steps have equal singular values, so that the outer step need not make them."""


ADAMW = InnerOptimizer(state_bytes=8, step_size=1.0, cold_steps=8, noise_exponent=2 / 3)
OPTIMIZERS = {
    "adamw": ADAMW,
    "adamw_8bit": replace(ADAMW, state_bytes=2),
    "muon": replace(ADAMW, state_bytes=4, is_isotropic=True),
}
