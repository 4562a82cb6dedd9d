"""What a user should be told about the held-out figures."""

from skerry.common.goals import LOSS
from skerry.syncer.core.evaluation import NOT_FINITE
from skerry.syncer.core.state import RunState

_NOISE = 0.01
"""A held-out figure that is worse than the best by less than this share is not reported."""


def warnings(state: RunState, has_patience: bool) -> list[str]:
    """The alarm and any worsening.

    With `has_patience` the best is exported, so a decline is harmless.
    """
    return [warning for warning in (alarm(state), worsening(state, has_patience)) if warning]


def alarm(state: RunState) -> str | None:
    """Why the run has paused by itself, if it has."""
    best, last = state.best_held_out, state.held_out
    if not (state.paused and best and last and last.has_blown_up):
        return None
    return (
        f"The run is paused, since its held-out loss has blown up to {shown(last.loss)}. It was "
        f"{best.loss:.4g} at step {best.global_step}, to which `skerry rollback DIR --to "
        f"{best.global_step}` returns. Lower train.lr or evict the cause, then `skerry resume`."
    )


def worsening(state: RunState, has_patience: bool) -> str | None:
    """Says if the merged model is worse than the base model, or than it has been."""
    best, last = state.best_held_out, state.held_out
    if best is None or last is None:
        return None
    goal, name = last.goal, last.goal.figure
    if (value := goal.value(last)) is None:
        measured = ", ".join([LOSS, *last.figures] if last.loss is not None else last.figures)
        return f"The run measures no {name} to choose the best model by. It measures {measured}."
    if name == LOSS and goal.cost(best) >= NOT_FINITE:
        return "The held-out loss has never been finite. Look for a bad held-out row."
    if has_patience and best.global_step:
        return None
    base = goal.value(state.base) if state.base else state.base_loss if name == LOSS else None
    if base is not None and (value < base if goal.is_higher_better else value > base):
        return (
            f"WARNING: at step {last.global_step} the model is WORSE THAN THE BASE MODEL: its "
            f"held-out {name} is {shown(value)}, against {base:.4f}. "
            "Try a lower train.lr or fewer epochs."
        )
    if goal.cost(last) > goal.cost(best) + _NOISE * abs(goal.cost(best)):
        change = "fallen" if goal.is_higher_better else "risen"
        return (
            f"The held-out {name} has {change} from {shown(goal.value(best))} at step "
            f"{best.global_step} to {shown(value)}, so the model may be overfitting. `skerry "
            "export --best` takes the best snapshot, and eval.patience ends such a run early."
        )
    return None


def shown(value: float | None) -> str:
    if value is None:
        return "unknown"
    return "NaN or infinity" if value >= NOT_FINITE else f"{value:.4f}"
