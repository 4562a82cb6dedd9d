"""Takes a run's steps with a task's transformers Trainer, in place of `loop.py`."""

import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import torch

from skerry.common.config.recipe import Recipe
from skerry.learner.core.plan import Plan
from skerry.learner.fleet import rollouts
from skerry.learner.fleet.connect import PlannedFleet
from skerry.learner.fleet.member import Feed, Member, without_end
from skerry.learner.fleet.schedule import learning_rate
from skerry.learner.tasks.interface import GeneratingTrainer
from .baseline import Baseline
from .loop import LOG_SECONDS, Prefetcher

log = logging.getLogger(__name__)


def train(
    recipe: Recipe,
    prefetcher: Prefetcher,
    trainer: GeneratingTrainer,
    optimizer: torch.optim.Optimizer,
    fleet: PlannedFleet | Baseline,
    most_in_pass: int,
    is_first_rank: bool,
) -> None:
    """`prefetcher` gives the rows of all ranks."""

    def batches() -> Iterator[list[Any]]:
        logged_at = -math.inf
        while not fleet.finished:
            plan, dropped = fleet.plan, prefetcher.dropped.total()
            examples = prefetcher.take(plan.rows, plan.likely_next_rows)
            fleet.dropped(prefetcher.dropped.total() - dropped if is_first_rank else 0)
            if time.monotonic() - logged_at > LOG_SECONDS and (last := rollouts.latest(trainer)):
                logged_at = time.monotonic()
                figures = ", ".join(f"{name} {value:.3g}" for name, value in last.figures.items())
                log.info("%.1f%%, %s", 100 * plan.progress, figures)
            if examples:
                yield trainer.micro_batches(examples, most_in_pass, first_row=plan.rows[0][0])
            else:
                fleet.step(0)

    def rates(plan: Plan) -> list[float]:
        return [learning_rate(recipe, plan.progress, plan.warmup)] * len(optimizer.param_groups)

    trainer.optimizer = optimizer
    without_end(trainer)
    feed = Feed(rates, batches(), trainer.num_iterations)
    trainer.add_callback(Member(trainer, fleet, recipe, feed))
    trainer.train()
