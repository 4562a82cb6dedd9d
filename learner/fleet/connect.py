"""`connect` and `Fleet`, which join a model to a run. The built-in tasks use them too."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Self

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from skerry.common.config.recipe import Recipe
from skerry.common.config.run import Description
from skerry.common.errors import EXIT_RETRYABLE, SkerryError
from skerry.common.process import progress
from skerry.common.protocol.join import NAME_VARIABLE, load_join
from skerry.common.protocol.messages import check_name
from skerry.learner.artifacts import companion
from skerry.learner.client import bootstrap
from skerry.learner.client.link import Link
from skerry.learner.core.plan import Fetched, Measurement, Plan, Rollouts
from skerry.learner.core.replica import Usage
from skerry.learner.device.memory import UsageMeter
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import BUSY_TOKENS
from skerry.learner.weights import fragments
from .joining import JoinRequest, join_run
from .preemption import FLUSH_SECONDS, PreemptionSignal
from .sampler import STEPS_AHEAD, LedgerSampler
from .schedule import FleetScheduler

log = logging.getLogger(__name__)

_LEAVE_SECONDS = 3.0
_collectors: list[list["Fleet"]] = []


@contextlib.contextmanager
def collected() -> Iterator[list["Fleet"]]:
    """The fleets that are joined within the block, by code that does not return them."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


class Fleet:
    """A learner's membership of a run, from `connect`. Use it in a `with` block, or `close` it."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, request: JoinRequest, ranks: Ranks
    ) -> None:
        self._optimizer, self._ranks = optimizer, ranks
        self._plan = Plan()
        self._is_open, self._is_retired = True, False
        self._dropped = 0
        self._recipe = recipe = request.description.run.recipe
        self._schedulers: list[FleetScheduler] = []
        self._sampler: LedgerSampler | None = None
        if request.wants_sampler:
            self._sampler = LedgerSampler(request.rows, recipe.train.seed, ranks)
        elif recipe.kind.has_own_loop and recipe.has_total_batch:
            raise SkerryError(
                "This run deals train.total_batch_size among its learners, so a loop must take "
                "its batches from fleet.sampler: call connect() with rows=len(dataset). For a "
                "trainer or a loop with a batch of its own, leave that key out."
            )
        self._leave_by: float | None = None
        if request.name:
            check_name(request.name)
        with progress.doing("Comparing the weights with the run's, or uploading them"):
            spec, self._weights, holds = join_run(model, request, ranks)
        self._measure, self._eval_rows = request.measure, spec.eval_rows
        self._link, self._meter = request.link, UsageMeter(self._weights.device)
        if ranks.rank == 0:
            where = request.join, request.description, spec, request.name
            self._link = self._link or Link(*where, holds)
            ahead = STEPS_AHEAD if self._sampler else 1
            self._link.loaded(holds, self._weights.copier.allocate, ahead, request.rows_per_step)
            on_gpu = self._weights.device.type == "cuda"
            self._link.is_filled_by(ranks.size, ranks.size * BUSY_TOKENS if on_gpu else 0)
            if request.applies_lr_scale:
                self._link.applies_lr_scale()
        self._preemption = PreemptionSignal(request.signals)
        for joined in _collectors:
            joined.append(self)
        try:
            self._await_step(self._is_told_to_leave())
        except BaseException:
            self._close()
            raise

    @property
    def finished(self) -> bool:
        """Whether the run's budget is spent and merged. The module then holds the result."""
        return self._plan.finished

    @property
    def progress(self) -> float:
        """The whole fleet's progress from 0 to 1, at the step to come. Schedules follow it."""
        return self._plan.progress

    @property
    def sampler(self) -> Iterable[list[int]]:
        """A DataLoader's `batch_sampler`: for each step, this rank's part of its rows.

        The fleet then trains every row once in each epoch, through any kills. It may end before
        the run does, so iterate over the loader inside `while not fleet.finished`.
        """
        if self._sampler is None:
            raise SkerryError("For a sampler, call connect() with rows=len(dataset).")
        return self._sampler

    def scheduler(self, optimizer: Optimizer) -> LRScheduler:
        """Make the optimizer's rates follow the recipe's `train.schedule` and `train.warmup`.

        Its present rates are the peak. They are set now and by each `step`, from `progress`.
        """
        if self._link:
            self._link.applies_lr_scale()
        self._schedulers.append(FleetScheduler(optimizer, self._recipe, self._plan))
        return self._schedulers[-1]

    def step(self, tokens: int, loss: float | None = None) -> None:
        """Call it after each optimizer step, on every rank, with the tokens that rank trained.

        It applies the rounds that have arrived, encodes the deltas that are asked for, and
        returns without waiting for the network. It waits only while there is nothing to train.
        After SIGTERM or `skerry retire` it pushes the unmerged work and raises SystemExit.
        """
        if not self._is_open and not self.finished:
            raise SkerryError("This learner has left the fleet. Call step() inside the with block.")
        if not 0 <= tokens < 2**48:
            raise SkerryError(f"tokens must be a count of this step's tokens, not {tokens!r}.")
        if self.finished:
            return
        as_planned = self._sampler is None or self._sampler.trained_as_planned()
        total, dropped, must_leave = self._ranks.total(
            [int(tokens), self._dropped, self._must_leave()]
        )
        if self._link:
            self._link.dropped(int(dropped))
            seconds = time.monotonic() - self._step_began
            loss = loss if loss is None else float(loss)
            self._link.stepped(int(total), seconds, loss, as_planned, Usage(*self._meter.read()))
        self._await_step(must_leave > 0)
        if self.finished:
            self.close()

    def close(self) -> None:
        """Push the unmerged work, and leave. The step that finishes the run does it too."""
        try:
            if self._is_open and self._link and not self.finished:
                log.warning(
                    "This learner's loop has ended at %.0f%% of the run.", 100 * self.progress
                )
                self._link.out_of_work()
            if self._is_open:
                self._leave()
        finally:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        _error: BaseException | None,
        _traceback: TracebackType | None,
    ) -> None:
        """Leaves the run.

        After an exception the weights may be half updated, so nothing is pushed.
        """
        if kind:
            self._close()
        else:
            self.close()

    def _is_told_to_leave(self) -> bool:
        return self._ranks.total([self._must_leave()])[0] > 0

    def _must_leave(self) -> bool:
        return self._preemption.deadline is not None or bool(self._link and self._link.is_retired)

    def _await_step(self, must_leave: bool) -> None:
        self._step_began = time.monotonic()
        wait = has_restarted = False
        while not must_leave:
            self._boundary(wait)
            has_restarted |= self._plan.restart
            if self._plan.train or self._plan.finished:
                # The step's time includes the boundary's work, and no time spent idle.
                self._step_began = time.monotonic() if wait else self._step_began
                for scheduler in self._schedulers:
                    scheduler.follow(dataclasses.replace(self._plan, restart=has_restarted))
                return
            wait, must_leave = True, self._is_told_to_leave()
        self._is_retired = self._ranks.total([bool(self._link and self._link.is_retired)])[0] > 0
        why = "Retired" if self._is_retired else "Preempted or told to stop"
        log.info("%s. Pushing the unmerged work.", why)
        self._leave()
        self._close()
        raise SystemExit(0 if self._is_retired else EXIT_RETRYABLE)

    def _leave(self) -> None:
        seconds = _LEAVE_SECONDS if self.finished else FLUSH_SECONDS
        self._leave_by = self._preemption.deadline or time.monotonic() + seconds
        finished = self.finished
        self._boundary(wait=False)
        while not self._plan.finished:
            self._boundary(wait=True)
        self._plan = dataclasses.replace(self._plan, finished=finished)

    def _boundary(self, wait: bool) -> None:
        plan = self._weights.relay.share(lambda: self._decide(wait))
        payloads = self._weights.carry_out(plan)
        if plan.restart and self._optimizer:
            self._optimizer.state.clear()  # It belongs to other weights, and may hold NaN.
        for encode, payload in zip(plan.encodes, payloads, strict=True):
            if self._link and payload:
                self._link.encoded(encode, payload)
        self._plan = dataclasses.replace(plan, applies=())
        if self._sampler:
            self._sampler.plan = self._plan
        if plan.evaluate is not None:
            self._evaluate(plan.evaluate)

    def _evaluate(self, global_step: int) -> None:
        began, found = time.monotonic(), Measurement()
        if self._measure:
            with self._weights.at_anchor():
                found = self._measure(self._eval_rows)
        seconds = time.monotonic() - began
        self._step_began += seconds
        if self._link:
            self._link.evaluated(global_step, found, seconds)

    def _decide(self, wait: bool) -> tuple[Plan, list[Fetched]]:
        assert self._link is not None, "only rank 0 decides"
        return self._link.next_plan(wait, self._leave_by, self._weights.relay.has_delivered)

    def _close(self) -> None:
        self._is_open = False
        if self._link:
            self._link.close()
        self._weights.relay.close()
        self._preemption.close()


class PlannedFleet(Fleet):
    """The fleet of the built-in loop and of trainers, which follow its plan. Not public."""

    @property
    def plan(self) -> Plan:
        return self._plan

    def dropped(self, rows: int) -> None:
        """Notes how many of this rank's rows could not be trained. Call it before each `step`."""
        self._dropped = rows

    def generated(self, rollouts: Rollouts) -> None:
        if self._link:
            self._link.generated(rollouts)

    def abandon(self) -> None:
        """Leaves without a push. Its rows return at once, and not when its lease ends."""
        if self._link and self._is_open:
            self._link.abandon()
        self._close()

    def whole_batches(self) -> Iterator[list[int]]:
        """Like `sampler`, with the rows of all ranks."""
        assert self._sampler is not None
        return self._sampler.whole_batches()

    def end_run(self) -> None:
        """Asks the syncer to finish the run, and returns when it has."""
        if self._link:
            self._link.end_run()
        self._await_step(self._is_told_to_leave())


def connect(
    model: nn.Module,
    join: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    syncer: str | None = None,
    optimizer: Optimizer | None = None,
    rows: int | None = None,
) -> Fleet:
    """Join a run whose recipe has `task: custom`, and return when `model` holds its weights.

    Args:
        model: Its trainable parameters, which must be float32, are what the fleet merges. It may be
            plain, in DistributedDataParallel, or sharded by `fully_shard`. Its buffers and frozen
            parameters are neither sent, checked nor exported.
        join: The syncer's join.json. Without it, SKERRY_JOIN holds that file's content.
        name: A restarted learner that keeps its name replaces its old self at once. SKERRY_NAME,
            which a recipe's script is started with, takes its place.
        syncer: HOST:PORT, in place of the join file's address.
        optimizer: Its state is cleared whenever the syncer resets this learner.
        rows: The length of the data set, which must be the same everywhere, for `Fleet.sampler`.

    Raises:
        SkerryError: The join file, the model or the recipe does not fit.
        RetryableError: The syncer cannot be reached.
    """
    ranks = Ranks()
    request = request_for(model, join, name, syncer, ranks)
    if rows is not None and rows < 1:
        raise SkerryError(f"rows must be the length of the data set, not {rows}.")
    train = request.description.run.recipe.train
    if not (rows or train.max_tokens or train.max_rounds):
        budget = next(iter(train.budgets))
        raise SkerryError(
            f"This run's budget is train.{budget}, so connect() needs rows=len(dataset)."
        )
    request = dataclasses.replace(request, rows=rows or 0, wants_sampler=bool(rows))
    return Fleet(model, optimizer, request, ranks)


def request_for(
    model: nn.Module,
    join: str | os.PathLike[str] | None,
    name: str | None,
    syncer: str | None,
    ranks: Ranks,
    trainer: object = None,
) -> JoinRequest:
    """Builds the request with which a user's own model joins."""
    fragments.trainable(model)
    where = load_join(join, syncer)
    description = ranks.decide(Description, lambda: bootstrap.describe(where))
    if not (recipe := description.run.recipe).kind.has_own_loop:
        raise SkerryError(
            f"connect() needs a recipe with task: custom, and this run's is {recipe.task}."
        )
    return JoinRequest(
        where,
        description,
        os.environ.get(NAME_VARIABLE) or name,
        offloads_anchor=recipe.train.anchor == "cpu",
        notes=_of_unused_keys(recipe, has_trainer=trainer is not None),
        companion=lambda: companion.pack(fragments.unwrapped(model), trainer),
    )


def _of_unused_keys(recipe: Recipe, has_trainer: bool) -> tuple[str, ...]:
    unused = recipe.keys_of_the_loop
    if recipe.train.lr is not None and not has_trainer:
        unused.append("train.lr")
    why = "These keys have no effect, since your own code builds the model and its optimizer"
    return (f"{why}: {', '.join(unused)}.",) if unused else ()
