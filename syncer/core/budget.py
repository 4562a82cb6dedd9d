"""Tracks a run's progress against its budgets, and checks the orders that change them."""

import math
from collections.abc import Collection, Sequence

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError, listed
from skerry.common.protocol.messages import Action, Clock, Order
from .peers import Peer
from .records import Steered
from .state import RunState


def step_rates(peers: Sequence[Peer]) -> dict[str, float]:
    """Steps a second. A learner that has not finished a step is taken to be an average one."""
    known = {p.name: 1 / p.report.step_seconds for p in peers if p.report.step_seconds}
    usual = sum(known.values()) / len(known) if known else 1.0
    return {peer.name: known.get(peer.name, usual) for peer in peers}


def effective_size(peers: Sequence[Peer]) -> float:
    """1 / the sum of the squared weights."""
    rates = step_rates(peers).values()
    return sum(rates) ** 2 / sum(rate**2 for rate in rates) if peers else 1.0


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

    def steps_per_learner(self, peers: Sequence[Peer]) -> float:
        """The length of the whole run, if these learners share it equally."""
        per_step = max(self._row_progress(), self._token_progress(peers))
        return 1 / (per_step * len(peers)) if per_step and peers else math.inf

    def clocks(
        self, peers: Collection[Peer], working: Sequence[Peer], lr_scale: float
    ) -> dict[str, Clock]:
        progress, per_step = self._leading(peers, working)
        if not per_step and self._train.max_rounds:
            progress += 0.5 / self._train.max_rounds  # The middle of the round to come.
        rates = step_rates(working)
        fleet_rate = sum(rates.values())
        return {
            peer.name: Clock(
                min(progress, 1.0),
                per_step * fleet_rate / rates[peer.name] if peer.name in rates else 0.0,
                peer.steps,
                lr_scale,
            )
            for peer in peers
        }

    def progress(self, peers: Collection[Peer]) -> float:
        is_whole = self._state.finished and not self._state.stopping
        return 1.0 if is_whole else min(1.0, self._leading(peers, ())[0])

    def seconds_left(self, peers: Collection[Peer], seconds_per_round: float) -> float | None:
        """The time left, at the speed of the learners that are training now."""
        training = [peer for peer in peers if peer.report.step_seconds and not peer.report.idle]
        progress, per_step = self._leading(peers, training)
        speed = per_step * sum(step_rates(training).values())
        by_work = max(0.0, 1 - progress) / speed if speed else math.inf
        seconds = min(by_work, self.rounds_left() * seconds_per_round)
        return seconds if training and math.isfinite(seconds) else None

    def _leading(self, peers: Collection[Peer], working: Sequence[Peer]) -> tuple[float, float]:
        """The progress, and what one step of one learner adds to it."""
        state, train = self._state, self._train
        candidates = [(state.global_step / (train.max_rounds or math.inf), 0.0)]
        if self.total_rows:
            rows = state.ledger.merged + sum(p.member.rows_between(0, p.cursor) for p in peers)
            left = max(0.0, 1 - rows / self.total_rows)  # The last step may be a short one.
            candidates.append((rows / self.total_rows, min(left, self._row_progress())))
        if train.max_tokens:
            tokens = self._tokens(peers)
            candidates.append((tokens / train.max_tokens, self._token_progress(working)))
        return max(candidates)

    def _tokens(self, peers: Collection[Peer]) -> int:
        unmerged = sum(peer.tokens - peer.member.merged_tokens for peer in peers)
        return self._state.merged_tokens + unmerged

    def _row_progress(self) -> float:
        return min(1.0, self._train.batch_size / (self.total_rows or math.inf))

    def _token_progress(self, peers: Sequence[Peer]) -> float:
        tokens_per_step = sum(p.tokens for p in peers) / max(1, sum(p.steps for p in peers))
        return tokens_per_step / (self._train.max_tokens or math.inf)


def record_for(order: Order, recipe: Recipe, state: RunState) -> Steered:
    if order.action in (Action.EVICT, Action.ADMIT):
        is_eviction = order.action == Action.EVICT
        names = [*state.members, *state.careers] if is_eviction else list(state.evicted)
        if order.learner not in names:
            kind, known = "evicted " * (not is_eviction), listed(sorted(set(names)), 20) or "none"
            raise SkerryError(
                f"the run has no {kind}learner {order.learner[:100]!r}. It has: {known}."
            )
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
    train = recipe.train
    epochs = train.epochs or (None if train.max_tokens or train.max_rounds else 1)
    budgets = {"epochs": epochs, "max_tokens": train.max_tokens, "max_rounds": train.max_rounds}
    wanted = {key: value for key in budgets if (value := getattr(order, key)) is not None}
    present = ", ".join(f"train.{key} {value:,}" for key, value in budgets.items() if value)
    if not wanted:
        raise SkerryError(f"give a new total. The budget is {present}.")
    for key, value in wanted.items():
        if not (current := budgets[key]):
            raise SkerryError(f"train.{key} does not limit this run. Its budget is {present}.")
        if not current < value < (1e6 if key == "epochs" else 2**62):
            raise SkerryError(f"give the new total, which must be above train.{key} {current:,}.")
    return Steered("extend", order.epochs, order.max_tokens, order.max_rounds)
