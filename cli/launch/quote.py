"""Estimates whether a recipe fits a fleet, its step time, and its cost."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from skerry.cli.plan.forecast import Forecast, Setting, forecast, gpu_state_bytes
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.deploy.pricing import budget
from skerry.deploy.pricing.gpus import Machines
from skerry.deploy.pricing.meter import Rates
from skerry.deploy.pricing.prices import Offer, without_regions
from skerry.learner.device.sizing import CAP, ModelSize

log = logging.getLogger(__name__)

_USED_SHARE_OF_FLOPS = 0.3
_SHORTEST_STEP_SECONDS = 0.2
_CLOUD_LINK, _HEAD_CORES = 1e9 / 8, 4
# Estimates, for the head and for SkyPilot's controller of managed jobs.
_DOLLARS_PER_GB_HOUR, CONTROLLER_DOLLARS = 0.012, 0.2


def overhead(head_memory_gb: int) -> float:
    return _DOLLARS_PER_GB_HOUR * max(16, head_memory_gb) + CONTROLLER_DOLLARS


@dataclass(frozen=True)
class MachineSizes:
    """The defaults are for a model whose size is not known."""

    head_memory_gb: int = 16
    head_disk_gb: int = 100
    learner_disk_gb: int = 256
    learner_cache_gb: int = 50


@dataclass
class Quote:
    recipe: Recipe
    size: ModelSize
    rows: int | None
    egress_price: float | None
    """None on a cluster of the user's own."""

    def fits(self, machines: Machines) -> bool:
        """Whether the model fits, with its anchor in host memory.

        An unknown GPU is taken to fit.
        """
        state = gpu_state_bytes(
            self.recipe, self.size, machines.nodes * machines.count, with_anchor=False
        )
        row = self.size.least_row_bytes(self.recipe.train.gradient_checkpointing)
        return machines.kind is None or state + row <= CAP * machines.kind.gigabytes * 1e9

    def _teraflops(self, machines: Machines) -> float:
        """The compute of those ranks that a step has rows for."""
        ranks = min(machines.nodes * machines.count, self.recipe.batch)
        return ranks * (machines.kind.teraflops if machines.kind else 100)

    def _forecast(self, learners: Sequence[Machines]) -> Forecast:
        """Predicts the run.

        A token takes 4 operations for a frozen weight, and 6 for one that trains.
        """
        tokens = self.recipe.batch * self.size.tokens_per_row
        work = (4 * self.size.parameters + 2 * self.size.trainable) * tokens
        each = [self._teraflops(learner) for learner in learners]
        # A total batch is dealt by speed. With a batch for each, the slowest sets the pace.
        speed = _USED_SHARE_OF_FLOPS * 1e12 * (sum if self.recipe.has_total_batch else min)(each)
        seconds = min(1e5, max(_SHORTEST_STEP_SECONDS, work / speed))
        price = self.egress_price or 0
        setting = Setting(
            len(learners),
            _CLOUD_LINK,
            step_seconds=seconds,
            head_cores=_HEAD_CORES,
            egress_price=price,
        )
        return forecast(self.recipe, self.size, self.rows, setting)

    def sizes(self, learners: Sequence[Machines], merge: bool) -> MachineSizes:
        """The head also needs room for the export."""
        found, model = self._forecast(learners), 4e-9 * self.size.parameters
        copies = 3 if merge or self.recipe.tuning.method == "full" else 1
        memory = math.ceil(1.2e-9 * found.head_memory_bytes + 6)
        disk = math.ceil(1.2e-9 * found.head_disk_bytes + copies * model + 50)
        return MachineSizes(
            memory, disk, max(150, math.ceil(2 * model + 100)), math.ceil(model + 10)
        )

    def _overhead(self, learners: Sequence[Machines]) -> float:
        return overhead(self.sizes(learners, merge=False).head_memory_gb)

    def best_fleet(self, dollars: float, offers: Sequence[Offer], most: int) -> list[Machines]:
        """Rent, egress and the head together stay within `dollars` an hour."""
        most = min(most, self.recipe.sync.max_learners)
        # A learner's steps are shortest, and its egress is highest, in the largest fleet.
        candidates = [
            budget.Candidate(
                offer.machines,
                self._teraflops(offer.machines),
                offer.dollars_per_hour,
                self._forecast([offer.machines] * most).egress_dollars_per_hour / most,
            )
            for offer in without_regions(offers)
            if offer.machines.kind and self.fits(offer.machines)
        ]
        if not candidates:
            raise SkerryError(
                "The model fits no machine on offer. Try tuning.method: qlora, "
                "a lower data.max_length, or --gpu with several nodes."
            )
        overhead = self._overhead([candidates[0].machines] * most)
        if not (chosen := budget.choose(candidates, dollars - overhead, most)):
            cheapest = min(candidates, key=lambda candidate: candidate.rent + candidate.egress)
            raise SkerryError(
                f"The cheapest fleet that fits the model, {cheapest.machines}, takes a --budget of "
                f"{math.ceil(100 * (cheapest.rent + cheapest.egress + overhead)) / 100:.2f}."
            )
        return [candidate.machines for candidate in chosen]

    def describe(self, learners: Sequence[Machines], rates: Rates | None) -> str:
        found, lines = self._forecast(learners), {}
        for index, machines in enumerate(learners):
            rent = (
                f", ${rates.learners[f'learner-{index}']:.2f} an hour"
                if rates and not machines.host
                else ""
            )
            lines[f"learner-{index}"] = f"{machines}{rent}"
            if not self.fits(machines):
                log.warning("The model may not fit %s. See `skerry plan`.", machines)
            if machines.nodes * machines.count > self.recipe.batch:
                log.warning("%s has more GPUs than the batch has rows.", machines)
        sizes = self.sizes(learners, merge=False)
        lines["head"] = (
            f"{sizes.head_memory_gb} GB of memory and {sizes.head_disk_gb} GB of disk, or more"
        )
        lines["interval"] = f"about {found.interval_steps} steps, in {found.codec}"
        lines["batch"] = f"about {found.total_batch_size:,} rows in a step of the whole fleet"
        for warning in found.warnings:
            log.warning("%s", warning)
        if self.egress_price is not None:
            lines["egress"] = f"about ${found.egress_dollars_per_hour:.2f} an hour"
            if found.total_egress_dollars is not None:
                lines["egress"] += f", and ${found.total_egress_dollars:.2f} in all"
        if rates and (rates.head or any(rates.learners.values())):
            total = sum(rates.learners.values()) + found.egress_dollars_per_hour + rates.head
            lines["total"] = f"about ${total:.2f} an hour, ${rates.head:.2f} of it on demand"
        return "\n".join(f"{label:<11} {text}" for label, text in lines.items())
