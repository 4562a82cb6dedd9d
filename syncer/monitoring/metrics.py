"""Turns a status into metrics, for Prometheus and experiment trackers."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from skerry.common.status import Status

_OF_A_LEARNER = {
    "step_seconds": "Smoothed time of one step",
    "batch_size": "Rows in one of its steps",
    "round_trip_seconds": "Of a message to the syncer and back",
    "tokens_per_second": "Speed",
    "interval_steps": "Its steps between two merges of a fragment",
    "loss": "Smoothed training loss",
    "peak_memory_bytes": "On its first rank's device",
    "gpu_use": "The share of the time in which its first GPU is busy",
}
_COUNTED_FOR_A_LEARNER = {
    "incarnations": "Starts",
    "merged_steps": "Steps that every fragment holds",
    "wasted_steps": "Steps that were lost with it",
    "bytes_up": "Sent",
    "bytes_down": "Received",
}


class Gauge(NamedTuple):
    value: float
    meaning: str


def of_run(status: Status) -> dict[str, Gauge]:
    """The run's figures that are known, by name."""
    training = sum(learner.state == "training" for learner in status.learners)
    figures: dict[str, tuple[float | None, str]] = {
        "global_step": (status.global_step, "Rounds merged"),
        "progress": (status.progress, "From 0 to 1"),
        "seconds_left": (status.seconds_left, "At the present speed"),
        "running": (status.state == "running", "1 while it trains"),
        "finished": (status.is_finished, "1 once it is finished"),
        "warnings": (len(status.warnings), "How many the status shows"),
        "training_loss": (status.loss, "Smoothed, over the learners"),
        "held_out_loss": (status.held_out.loss if status.held_out else None, "The latest"),
        "tokens": (status.tokens, "Merged"),
        "rows_merged": (status.rows.merged, "Over all epochs"),
        "rows_repeated": (status.rows.repeated, "After kills"),
        "failed_groups": (status.failed_groups, "Prompts on which a reward has failed"),
        "interval_steps": (status.interval_steps.mean, "Realized, in the mean"),
        "total_batch_size": (status.total_batch_size, "Rows in one step of the whole fleet"),
        "paused": (status.paused, "1 while it is paused"),
        "mirror_age_seconds": (
            status.mirror.age_seconds if status.mirror else None,
            "How far it lags",
        ),
        "dollars_spent": (status.dollars.spent if status.dollars else None, "An estimate"),
        "learners_training": (training, "Learners that are in a step"),
    }
    return {
        name: Gauge(float(value), meaning)
        for name, (value, meaning) in figures.items()
        if value is not None
    }


class _Scrape(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        for name, (value, about) in of_run(self._status).items():
            yield GaugeMetricFamily(f"skerry_{name}", about, value)
        figures = GaugeMetricFamily("skerry_held_out", "Beside the loss", labels=["figure"])
        if held_out := self._status.held_out:
            for name, value in held_out.figures.items():
                figures.add_metric([name], value)
        yield figures
        training = GaugeMetricFamily("skerry_training", "Beside the loss", labels=["figure"])
        for name, value in self._status.figures.items():
            training.add_metric([name], value)
        yield training
        traffic = CounterMetricFamily("skerry_bytes", "On the wire", labels=["kind"])
        for kind, size in vars(self._status.bytes).items():
            traffic.add_metric([kind], size)
        yield traffic
        for key, about in (_OF_A_LEARNER | _COUNTED_FOR_A_LEARNER).items():
            family = (GaugeMetricFamily if key in _OF_A_LEARNER else CounterMetricFamily)(
                f"skerry_learner_{key}", about, labels=["learner"]
            )
            for learner in self._status.learners:
                if (value := getattr(learner, key)) is not None:
                    family.add_metric([learner.name], value)
            yield family


def exposition(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Scrape(status))
    return generate_latest(registry)
