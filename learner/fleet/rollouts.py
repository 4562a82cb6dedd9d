"""Reads what one of TRL's online trainers, such as GRPO's, has generated in its last step."""

import re
from typing import Any

from skerry.common import goals
from skerry.common.protocol.messages import MAX_COMPLETION_LENGTH, Completion, figures_of
from skerry.learner.core.plan import Rollouts

_FIGURES = {
    "reward": goals.REWARD,
    "completions/mean_length": goals.LENGTH,
    "completions/clipped_ratio": goals.TRUNCATED,
    "frac_reward_zero_std": goals.NO_VARIANCE,
}
_PROMPT_CHARACTERS = 400


def latest(trainer: Any) -> Rollouts | None:
    """None for a trainer that has no rewards."""
    logged = getattr(trainer, "_metrics", {}).get("train", {})
    if not (isinstance(logged, dict) and logged.get("reward")):
        return None
    last = {name: values[-1] for name, values in logged.items() if values}
    each = ((re.fullmatch("rewards/(.+)/mean", name), value) for name, value in last.items())
    figures = {goals.REWARD: 0.0} | {found[1]: value for found, value in each if found}
    figures |= {ours: last[theirs] for theirs, ours in _FIGURES.items() if theirs in last}
    return Rollouts(figures, _best_and_worst(trainer), int(last.get("failed_groups", 0)))


def _best_and_worst(trainer: Any) -> tuple[Completion, ...]:
    """Of the completions of the last prompt."""
    logs = getattr(trainer, "_logs", {})
    if not logs.get("advantages"):
        return ()
    group = range(-min(trainer.num_generations, len(logs["advantages"])), 0)
    ranked = sorted(group, key=lambda place: -logs["advantages"][place])
    return tuple(
        Completion(
            _shortened(logs["prompt"][place], _PROMPT_CHARACTERS),
            _shortened(logs["completion"][place], MAX_COMPLETION_LENGTH),
            figures_of({name: values[place] for name, values in logs["rewards"].items()}),
        )
        for place in (ranked[0], ranked[-1])
    )


def _shortened(said: Any, most: int) -> str:
    """A text, or the last of some turns. Its middle goes, since the answer is at its end."""
    text = str(said[-1].get("content") if isinstance(said, list) else said)
    half = most // 2 - 2
    return text if len(text) <= most else f"{text[:half]} … {text[-half:]}"


def weights_have_changed(trainer: Any) -> None:
    """Makes vLLM load the weights before it generates again.

    TRL reloads them only after an optimizer step, and a merge or a measurement needs none.
    """
    if getattr(trainer, "use_vllm", False):
        trainer._last_loaded_step = -1
