"""What a user should be told about the held-out loss."""

from skerry.syncer.core.evaluation import NOT_FINITE
from skerry.syncer.core.state import RunState

_RISE = 0.01
"""Above the best held-out loss. A smaller one is noise."""


def warnings(state: RunState, has_patience: bool) -> list[str]:
    """The alarm and any worsening.

    With `has_patience` the best is exported, so a rise is harmless.
    """
    return [warning for warning in (alarm(state), worsening(state, has_patience)) if warning]


def alarm(state: RunState) -> str | None:
    """Why the run has paused by itself, if it has."""
    best, last = state.best_held_out, state.held_out
    if not (state.paused and best and last and last.has_blown_up):
        return None
    return (
        f"The run is paused, since its held-out loss has blown up to {_shown(last.loss)}. It was "
        f"{best.loss:.4g} at step {best.global_step}, to which `skerry rollback DIR --to "
        f"{best.global_step}` returns. Lower train.lr or evict the cause, then `skerry resume`."
    )


def worsening(state: RunState, has_patience: bool) -> str | None:
    """Says if the merged model is worse than the base model, or than it has been."""
    best, last = state.best_held_out, state.held_out
    if best is None or last is None:
        return None
    if best.loss >= NOT_FINITE:
        return "The held-out loss has never been finite. Look for a bad held-out row."
    if has_patience and best.global_step:
        return None
    if state.base_loss is not None and last.loss > state.base_loss:
        return (
            f"WARNING: at step {last.global_step} the model is WORSE THAN THE BASE MODEL: its "
            f"held-out loss is {_shown(last.loss)}, against {state.base_loss:.4f}. "
            "Try a lower train.lr or fewer epochs."
        )
    if last.loss > best.loss + _RISE * abs(best.loss):
        return (
            f"The held-out loss has risen from {best.loss:.4f} at step {best.global_step} to "
            f"{_shown(last.loss)}, so the model may be overfitting. `skerry export --best` takes "
            "the best snapshot, and eval.patience ends such a run early."
        )
    return None


def _shown(loss: float) -> str:
    return "NaN or infinity" if loss >= NOT_FINITE else f"{loss:.4f}"
