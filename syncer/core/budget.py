"""Tracks a run's progress against its budgets, and checks the orders that change them."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_sections import BUDGETS
from skerry.common.errors import SkerryError, listed
from skerry.common.protocol.messages import Action, Clock, Order
from .batches import speeds
from .peers import Peer
from .records import Steered
from .state import RunState


class _Progress(NamedTuple):
    share: float
    per_row: float
    """What one more row adds to the share."""


class Budget:
    def __init__(self, recipe: Recipe, rows_per_epoch: int, state: RunState) -> None:
        self.rows_per_epoch = rows_per_epoch
        self._recipe, self._state = recipe, state
        self.refresh()

    def refresh(self) -> None:
        """Reads the budgets again, after an extension."""
        recipe = self._state.budgeted(self._recipe)
        self.total_rows, self._train = recipe.total_rows(self.rows_per_epoch), recipe.train

    def is_met(self) -> bool:
        """Whether merged work has spent a budget. No kill can take that back."""
        state, train = self._state, self._train
        return (
            state.stopping
            or state.ledger.merged >= (self.total_rows or math.inf)
            or state.merged_tokens >= (train.max_tokens or math.inf)
            or self.rounds_left() <= 0
        )

    def rounds_left(self) -> float:
        return (self._train.max_rounds or math.inf) - self._state.global_step

    def tokens_are_trained(self, peers: Collection[Peer]) -> bool:
        return self._tokens(peers) >= (self._train.max_tokens or math.inf)

    def rows_are_trained(self, peers: Collection[Peer]) -> bool:
        """Whether these learners can get no more rows, unless another's lease ends."""
        if self.total_rows is None or self._state.ledger.free(self.total_rows):
            return False
        return not any(peer.rows_ahead for peer in peers)

    def run_rows(self, peers: Collection[Peer]) -> float:
        """The rows of the whole run, as far as they can be told."""
        per_row = max(self._row_progress(), self._token_progress(peers))
        return 1 / per_row if per_row else math.inf

    def clocks(
        self, peers: Collection[Peer], working: Sequence[Peer], lr_scale: float, interval: int
    ) -> dict[str, Clock]:
        progress, per_row = self._leading(peers, working)
        if not per_row and self._train.max_rounds:
            progress += 0.5 / self._train.max_rounds  # The middle of the round to come.
        progress, warmup = min(progress, 1.0), self._warmup(working, interval)
        each = speeds(working)
        fleet_speed, clocks = sum(each.values()), {}
        for peer in peers:
            own = min(1 - progress, per_row * peer.rows_per_step)  # The last step may be short.
            per_step = own * fleet_speed / each[peer.name] if peer.name in each else 0.0
            clocks[peer.name] = Clock(progress, per_step, peer.steps, lr_scale, warmup)
        return clocks

    def progress(self, peers: Collection[Peer]) -> float:
        is_whole = self._state.finished and not self._state.stopping
        return 1.0 if is_whole else min(1.0, self._leading(peers, ()).share)

    def seconds_left(self, peers: Collection[Peer], seconds_per_round: float) -> float | None:
        """The time left, at the speed of the learners that are training now."""
        training = [peer for peer in peers if peer.rows_per_second and not peer.report.idle]
        progress, per_row = self._leading(peers, training)
        speed = per_row * sum(speeds(training).values())
        by_work = max(0.0, 1 - progress) / speed if speed else math.inf
        seconds = min(by_work, self.rounds_left() * seconds_per_round)
        return seconds if training and math.isfinite(seconds) else None

    def steps_in_rounds(self, interval: int) -> float:
        """The steps of the fleet that `train.max_rounds` allows."""
        return (self._train.max_rounds or math.inf) * interval / len(self._state.versions)

    def _warmup(self, peers: Collection[Peer], interval: int) -> float | None:
        """The share of the run that `train.warmup_steps` take. All of it, while that is unknown."""
        if not self._train.warmup_steps:
            return self._train.warmup_steps
        steps = min(self.run_rows(peers) / self._recipe.batch, self.steps_in_rounds(interval))
        return self._train.warmup_steps / steps if math.isfinite(steps) else 1.0

    def _leading(self, peers: Collection[Peer], working: Sequence[Peer]) -> _Progress:
        """The progress by the budget that is nearest to its end."""
        state, train = self._state, self._train
        candidates = [_Progress(state.global_step / (train.max_rounds or math.inf), 0.0)]
        if self.total_rows:
            rows = state.ledger.merged + sum(p.member.rows_between(0, p.cursor) for p in peers)
            candidates.append(_Progress(rows / self.total_rows, self._row_progress()))
        if train.max_tokens:
            tokens = self._tokens(peers)
            candidates.append(_Progress(tokens / train.max_tokens, self._token_progress(working)))
        return max(candidates)

    def _tokens(self, peers: Collection[Peer]) -> int:
        unmerged = sum(peer.tokens - peer.member.merged_tokens for peer in peers)
        return self._state.merged_tokens + unmerged

    def _row_progress(self) -> float:
        return 1 / (self.total_rows or math.inf)

    def _token_progress(self, peers: Collection[Peer]) -> float:
        if not self._train.max_tokens:
            return 0.0
        tokens, rows = sum(p.tokens for p in peers), sum(p.rows_trained for p in peers)
        if not rows and self._state.ledger.merged:
            tokens, rows = self._state.merged_tokens, self._state.ledger.merged
        return tokens / max(1, rows) / self._train.max_tokens


def record_for(order: Order, recipe: Recipe, state: RunState) -> Steered:
    if order.action in (Action.EVICT, Action.ADMIT):
        is_eviction = order.action == Action.EVICT
        names = [*state.members, *state.careers] if is_eviction else list(state.evicted)
        if order.learner not in names:
            kind = "learner" if is_eviction else "evicted learner"
            known = listed(sorted(set(names)), 20) or "none"
            raise SkerryError(f"the run has no {kind} {order.learner[:100]!r}. It has: {known}.")
        return Steered("evict" if is_eviction else "admit", learner=order.learner)
    if order.action == Action.EXTEND:
        return _extension(order, state.budgeted(recipe))
    if order.action == Action.RESUME:
        if state.finished and not state.stopping:
            raise SkerryError("the run's budget is spent. Use `skerry extend`.")
        return Steered("resume")
    if state.finished:
        raise SkerryError("the run is finished.")
    return Steered("pause" if order.action == Action.PAUSE else "finish")


def _extension(order: Order, recipe: Recipe) -> Steered:
    budgets = recipe.train.budgets
    wanted = {key: value for key in BUDGETS if (value := getattr(order, key)) is not None}
    present = ", ".join(f"train.{key} {value:,}" for key, value in budgets.items())
    if not wanted:
        raise SkerryError(f"give a new total. The budget is {present}.")
    for key, value in wanted.items():
        if not (current := budgets.get(key)):
            raise SkerryError(f"train.{key} does not limit this run. Its budget is {present}.")
        if not current < value < (1e6 if key == "epochs" else 2**62):
            raise SkerryError(f"give the new total, which must be above train.{key} {current:,}.")
    return Steered("extend", **wanted)
