"""Decides when the held-out rows are scored, and by which learner.

A measurement is of the published weights of one snapshot, so the best can be exported as it was.
One learner holds its anchor at those versions, and scores it.
"""

import dataclasses
from dataclasses import dataclass

from skerry.common.config.recipe import Recipe
from skerry.common.goals import LOSS, Goal
from skerry.common.protocol.messages import MAX_ANSWER_LENGTH, MAX_NAME_LENGTH, Report, values_of
from .peers import FleetView, Peer
from .records import Evaluated
from .state import RunState

TIME_SHARE = 0.05
"""The most of one learner's time that scoring takes, besides the first and last measurement."""

NOT_FINITE = 1e30
"""Stands for a loss that is NaN or infinite, which the log's JSON cannot hold."""

_BLOW_UP_MARGIN = 0.5
"""Added to twice the best loss, since a small loss doubles by mere overfitting."""


@dataclass
class _Request:
    revision: int
    versions: tuple[int, ...]
    peer: Peer | None = None


class Evaluation:
    def __init__(self, recipe: Recipe, rows: int, state: RunState) -> None:
        policy = self._policy = recipe.eval
        self._default_goal, self._state = recipe.kind.goal, state
        self._is_on = rows > 0 and policy.every > 0
        self._tried_step = state.held_out.global_step if state.held_out else -1
        self._next_progress = state.progress + policy.every
        self._next_time = 0.0
        self._request: _Request | None = None
        if self._is_on and self._tried_step < 0 and state.global_step == 0:
            self.pin(revision=0)  # The first snapshot holds the base model.

    @property
    def pinned_revision(self) -> int | None:
        return self._request.revision if self._request else None

    @property
    def evaluator(self) -> Peer | None:
        return self._request.peer if self._request else None

    def wants_snapshot(self, view: FleetView, is_done: bool) -> bool:
        if self._request or not self._is_owed(view):
            return False
        is_due = view.progress >= self._next_progress and view.now >= self._next_time
        return is_done or (is_due and not view.spent)

    def blocks_finish(self, view: FleetView) -> bool:
        return self.evaluator is not None or self._is_owed(view)

    def _is_owed(self, view: FleetView) -> bool:
        return self._is_on and self._state.global_step > self._tried_step and bool(_able(view))

    def pin(self, revision: int) -> None:
        """A snapshot of the present state has begun."""
        self._request = _Request(revision, tuple(self._state.versions))

    def advance(self, view: FleetView) -> None:
        request = self._request
        if request is None or request.peer in view.active:
            return
        if request.versions != tuple(self._state.versions):
            self._request = None  # Any other learner may be past those versions.
        else:
            request.peer = min(_able(view), key=lambda peer: peer.report.step_seconds, default=None)

    def versions_for(self, peer: Peer) -> tuple[int, ...]:
        return self._request.versions if self._request and self._request.peer is peer else ()

    def result(self, view: FleetView) -> Evaluated | None:
        request = self._request
        if request is None or request.peer is None:
            return None
        report, step = request.peer.report, sum(request.versions)
        if report.evaluated_step != step and not report.leaving:
            return None
        self._request, self._tried_step = None, step
        figures = values_of(report.evaluated_figures)
        if report.evaluated_step != step or (report.evaluated_loss is None and not figures):
            return None
        self._next_progress = view.progress + self._policy.every
        self._next_time = view.now + report.evaluated_seconds / TIME_SHARE
        answers = (answer[:MAX_ANSWER_LENGTH] for answer in report.evaluated_answers)
        samples = tuple(zip(self._policy.prompts, answers, strict=False))
        record = Evaluated(
            step,
            request.revision,
            report.evaluated_loss,
            figures=figures,
            samples=samples,
            goal=self._goal(report),
            completions=request.peer.completions,
        )
        best = self._state.best_held_out
        is_best = best is None or record.goal.cost(record) < record.goal.cost(best)
        has_blown_up = self._has_blown_up(record) and not view.spent
        ends_run = self._is_patience_spent() and not (is_best or view.spent or has_blown_up)
        return dataclasses.replace(
            record, has_blown_up=has_blown_up, is_out_of_patience=ends_run, is_best=is_best
        )

    def _goal(self, report: Report) -> Goal:
        """The recipe's metric, or else that of a user's trainer, or else the task's."""
        metric = self._policy.metric
        if report.goal and metric in (None, report.goal):
            return Goal(report.goal[:MAX_NAME_LENGTH], report.is_higher_better)
        return Goal.named(metric) if metric else self._default_goal

    def _has_blown_up(self, record: Evaluated) -> bool:
        """Whether the loss is far above the best. After a resume, the lowest since then counts.

        Where another figure is the goal, only a loss that is not finite does.
        """
        best, lowest = self._state.best_held_out, self._state.lowest_since_pause
        if record.loss is None or best is None or best.loss is None or best.loss >= NOT_FINITE:
            return False
        limit = 2 * abs(best.loss if lowest is None else lowest) + _BLOW_UP_MARGIN
        return record.loss >= NOT_FINITE or (record.goal.figure == LOSS and record.loss > limit)

    def _is_patience_spent(self) -> bool:
        """Whether one more measurement that does not beat the best ends the run."""
        patience = self._policy.patience
        return patience is not None and self._state.measurements_since_best + 1 >= patience


def _able(view: FleetView) -> list[Peer]:
    return [peer for peer in view.active if not peer.report.leaving]
