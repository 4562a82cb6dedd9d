"""Loads what the recipe names and trains it, in a fleet or as the baseline."""

import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import signal

import safetensors.torch
import torch

from skerry.common import documents
from skerry.common.config import cache
from skerry.common.config.pinning import new_run
from skerry.common.config.recipe import Recipe
from skerry.common.config.run import Description, Run, Spec, with_defaults_of
from skerry.common.config.run_dir import BaselineResult, RunDir
from skerry.common.errors import SkerryError
from skerry.common.process import progress
from skerry.common.protocol.join import Join
from skerry.common.tensors import layout
from skerry.learner.client.inputs import RunInputs
from skerry.learner.client.link import Link
from skerry.learner.core.plan import Measurement
from skerry.learner.device import process_group, spill
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.ranks import Ranks
from skerry.learner.fleet.connect import PlannedFleet
from skerry.learner.fleet.joining import JoinRequest
from skerry.learner.tasks.registry import task_for
from skerry.learner.weights import fragments
from . import held_out, loop, optimizers, probe
from .baseline import Baseline
from .checkpoints import Checkpoints
from .gradients import Gradients
from .loop import Prefetcher
from .passes import Passes
from .slowed import SlowedFleet

log = logging.getLogger(__name__)

_FEWEST_EVAL_ROWS = 16


class Job:
    """The task's data and model, with the optimizer."""

    def __init__(self, inputs: RunInputs, ranks: Ranks, memory: DeviceMemory) -> None:
        self.task, self.recipe, self.ranks = task_for(inputs), inputs.run.recipe, ranks
        self.dataset, self.held_out = self.task.training_rows(), self.task.held_out_rows()
        for key in ("prompts", "patience", "metric"):
            if getattr(self.recipe.eval, key) and self.held_out is None:
                raise SkerryError(f"eval.{key} needs held-out rows: set data.holdout_rows.")
        self.prepared = prepared = self.task.prepare(ranks, memory)
        self.objective, self.placed = prepared.objective, prepared.placed
        self.longest, self.notes = prepared.longest, tuple(self.task.notes())
        for note in self.notes:
            log.warning("%s", note)
        may_checkpoint = self.recipe.train.gradient_checkpointing == "auto"
        self.passes = Passes(self.objective, self.placed.strategy, ranks, memory, may_checkpoint)
        with progress.doing("Trying how many rows fit in a pass"):
            self.passes.limit = probe.micro_batch(self.recipe, self.passes, prepared)
        log.info("%d rows. A pass takes %s.", len(self.dataset), self.passes.limit)
        self.gradients = Gradients(self.passes, self.recipe.train.max_grad_norm)
        if ranks.rank == 0:
            cache.prune()
        self.optimizer = optimizers.make_optimizer(self.recipe, self.objective.model)

    def train(self, fleet: PlannedFleet | Baseline) -> None:
        recipe, trainer, limit = self.recipe, self.prepared.trainer, self.passes.limit
        prefetcher = Prefetcher(self.dataset, recipe.train.seed, None if trainer else self.ranks)
        if trainer:
            from . import by_trainer

            if self.objective.can_checkpoint:
                self.objective.checkpoint(limit.checkpointed)
            most = limit.rows or max(1, (limit.tokens or 0) // self.longest)
            is_first = self.ranks.rank == 0
            by_trainer.train(recipe, prefetcher, trainer, self.optimizer, fleet, most, is_first)
        else:
            loop.train(recipe, prefetcher, self.gradients, self.optimizer, fleet)
        for reason, count in prefetcher.dropped.items():
            log.warning("This rank dropped %d rows: %s.", count, reason)
        for note in (note for note in self.task.notes() if note not in self.notes):
            log.warning("%s", note)

    def baseline(self, directory: RunDir, kind: type[Baseline] = Baseline) -> Baseline:
        """Builds the baseline, which resumes from the directory's checkpoint if there is one."""
        run, model = self.task.inputs.run, self.objective.model
        checkpoints = Checkpoints(directory, run, model, self.optimizer, self.ranks)
        return kind(self.recipe, len(self.dataset), checkpoints, self.ranks)

    def eval_rows(self) -> int:
        """A measurement takes a twentieth of the run's rows, so that a short run stays short."""
        if self.held_out is None:
            return 0
        planned = self.recipe.total_rows(len(self.dataset)) or 2**62
        limit = min(len(self.held_out), self.recipe.eval.max_rows)
        return min(limit, self.prepared.eval_rows or max(_FEWEST_EVAL_ROWS, planned // 20))

    def measure(self, rows: int) -> Measurement:
        assert self.held_out is not None
        found = held_out.measure(self.task, self.passes, self.held_out, rows)
        loss = found.loss if found.targets else None
        return Measurement(loss, found.figures, self.prepared.answer_prompts())


def join_fleet(
    join: Join,
    description: Description,
    name: str | None,
    link: Link | None,
    trust: bool,
    slowdown: float,
) -> None:
    with process_group.joined(description.run.recipe.sync.lease_seconds) as (ranks, memory):
        description = ranks.decide(Description, lambda: description)
        run, spec = description.run, description.spec
        job = Job(RunInputs.of(run, spec, join, trust), ranks, memory)
        torch.manual_seed(secrets.randbits(32))  # Learners must not share their dropout masks.
        request = JoinRequest(
            join,
            description,
            name,
            rows=len(job.dataset),
            model_revision=job.prepared.model_revision,
            eval_rows=job.eval_rows(),
            chat_template=job.prepared.chat_template,
            vocabulary=job.prepared.vocabulary,
            notes=job.notes,
            measure=job.measure,
            offloads_anchor=job.placed.offloads_anchor,
            signals=(signal.SIGTERM, signal.SIGHUP, signal.SIGINT),
            link=link,
        )
        kind = functools.partial(SlowedFleet, factor=slowdown) if slowdown > 1 else PlannedFleet
        with kind(job.objective.model, job.optimizer, request, ranks) as fleet:
            job.train(fleet)
    log.info("The run is finished.")


def train_alone(recipe: Recipe, directory: RunDir, trust: bool) -> None:
    with (
        process_group.joined(recipe.sync.lease_seconds) as (ranks, memory),
        contextlib.ExitStack() as stack,
    ):

        def claim() -> Run:
            new = new_run("baseline", recipe)
            stack.enter_context(directory.locked())
            if directory.run_file.exists():
                if (old := directory.read()).kind != "baseline":
                    directory.continuation(new)
                new = dataclasses.replace(new, recipe=with_defaults_of(old.recipe, recipe))
            if directory.baseline_result() and directory.continuation(new) != directory.read():
                raise SkerryError(f"{directory.path} holds the baseline of another recipe.")
            return new

        run = ranks.decide(Run, claim)
        if ranks.decide(bool, lambda: directory.baseline_result() is not None):
            log.info("This baseline is finished already.")
            return
        job = Job(RunInputs(run, None, None, trust), ranks, memory)
        if ranks.rank == 0:
            directory.write(run)
        torch.manual_seed(recipe.train.seed + ranks.rank)
        with contextlib.closing(job.baseline(directory)) as baseline:
            job.train(baseline)
        _save_baseline(directory, job, baseline)
        baseline.checkpoints.remove()
    log.info("The baseline is finished, after %d steps.", baseline.steps)


def _save_baseline(directory: RunDir, job: Job, baseline: Baseline) -> None:
    parameters, tensors = fragments.trainable(job.objective.model), {}
    for name, parameter in parameters.items():
        whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
        if job.ranks.rank == 0:
            tensors[name] = spill.copy(whole)
    if job.ranks.rank:
        return
    safetensors.torch.save_file(tensors, directory.baseline_weights)
    with directory.baseline_weights.open("rb") as file:
        os.fsync(file.fileno())
    spec = Spec(
        layout.split(fragments.specs(parameters), 1),
        digests=(),
        rows=len(job.dataset),
        model_revision=job.prepared.model_revision,
        chat_template=job.prepared.chat_template,
        vocabulary=job.prepared.vocabulary,
    )
    result = BaselineResult(spec, baseline.steps, baseline.rows, baseline.tokens)
    documents.replace_file(directory.baseline_file, documents.dump(result))
