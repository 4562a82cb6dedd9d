"""Formats a status for the terminal and the dashboard."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.filesize import decimal

from skerry.common import goals
from skerry.common.status import Completion, Dollars, HeldOut, LearnerStatus, Status

HEADINGS = (
    *("learner", "state", "starts", "batch", "s/step", "tokens/s", "interval", "merged", "wasted"),
    *("loss", "sent", "received", "memory", "GPU"),
)
_DEPARTED_SHOWN = 16
_FIGURES_SHOWN = 12
_UNIT_SECONDS = {"d": 86400, "h": 3600, "min": 60, "s": 1}


class Fact(NamedTuple):
    label: str
    figure: str
    remark: str


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def figure(name: str, value: float | None) -> str:
    shares = dict.fromkeys((goals.TRUNCATED, goals.NO_VARIANCE, goals.FAILED), ".0%")
    return _number(value, {goals.LENGTH: ",.1f", **shares}.get(name, ".4f"))


def rewards(completion: Completion) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in completion.rewards.items())


def _size(value: int | None) -> str:
    return decimal(value) if value else "-"


def duration(seconds: float) -> str:
    """Formats a duration in its largest unit, and the one after that."""
    left, counts = round(seconds), dict[str, int]()
    for unit, size in _UNIT_SECONDS.items():
        count, left = divmod(left, size)
        if count or counts:
            counts[unit] = count
    largest_two = list(counts.items())[:2]
    return " ".join(f"{count} {unit}" for unit, count in largest_two if count) or "0 s"


def facts(status: Status) -> Iterator[Fact]:
    """The run's figures. What is not known yet is left out."""
    step = f"global step {status.global_step:,}"
    remark = f"ended early, at {step}" if status.ended_early else step
    yield Fact("progress", f"{status.progress:.1%}", remark)
    if status.seconds_left is not None:
        yield Fact("time left", duration(status.seconds_left), "at the present speed")
    if status.loss is not None:
        yield Fact("training loss", f"{status.loss:.4f}", "smoothed")
    for name, value in list(status.figures.items())[:_FIGURES_SHOWN]:
        yield Fact(f"training {name}", figure(name, value), "smoothed")
    if status.held_out:
        yield from _held_out_facts(status.held_out)
    if (rows := status.rows).total:
        whole = f"in epoch {rows.epoch}" if rows.epoch else f"of {rows.total:,}"
        yield Fact("rows merged", f"{rows.merged:,}", f"{whole}, {rows.repeated:,} repeated")
    yield Fact("tokens", f"{status.tokens:,}", f"{status.trainable_params:,} trainable parameters")
    if batch := status.total_batch_size:
        yield Fact("total batch", f"{batch:,} rows", f"{_number(status.total_steps, ',')} steps")
    if policy := status.policy:
        remark = (
            f"{policy.merge} merge, outer rate {policy.outer_lr:.2f}, momentum "
            f"{policy.momentum:.2f}, train.lr x {policy.inner_factor:.2f}"
        )
        yield Fact("policy", policy.rule, remark)
    if status.kind == "fleet":
        interval, sent = status.interval_steps, status.bytes
        yield Fact(
            "interval", f"{_number(interval.mean, '.1f')} steps", f"target {interval.target}"
        )
        yield Fact("deltas", f"{decimal(sent.up)} up", f"{decimal(sent.down)} down, {status.codec}")
    if (mirror := status.mirror) and mirror.age_seconds is not None:
        remark = f"global step {_number(mirror.global_step, ',')}"
        yield Fact("mirror", f"{duration(mirror.age_seconds)} old", remark)
    if status.dollars:
        yield from _dollar_facts(status.dollars, status.is_finished)


def _held_out_facts(held_out: HeldOut) -> Iterator[Fact]:
    """The goal comes first, with its best value."""
    latest = {goals.LOSS: held_out.loss, **held_out.figures}
    bases = {goals.LOSS: held_out.base_loss, **held_out.base_figures}
    bests = {goals.LOSS: held_out.best_loss, **held_out.best_figures}
    names = sorted(latest, key=lambda name: name != held_out.goal.figure)
    for name in [name for name in names if latest[name] is not None][: 1 + _FIGURES_SHOWN]:
        remark = f"base {figure(name, bases.get(name))}"
        if name == held_out.goal.figure:
            best = f"best {figure(name, bests.get(name))} at step {held_out.best_step}"
            remark = f"at step {held_out.step}; {best}, {remark}"
        yield Fact(f"held-out {name}", figure(name, latest[name]), remark)


def _dollar_facts(dollars: Dollars, is_finished: bool) -> Iterator[Fact]:
    parts = f"${dollars.machines:,.2f} for machines, ${dollars.egress:,.2f} for egress"
    yield Fact("spent", f"${dollars.spent:,.2f}", f"an estimate: {parts}")
    if not is_finished:
        left = "-" if dollars.left is None else f"${dollars.left:,.2f}"
        limit = f", of at most ${dollars.limit:,.2f} in all" if dollars.limit else ""
        rate = f"${dollars.machines_per_hour:,.2f} an hour"
        yield Fact("to the end", left, f"an estimate, at {rate}{limit}")


def waiting(status: Status) -> str:
    """What follows the state, such as "for a learner" after "waiting"."""
    if not status.waiting_for:
        return ""
    return f"{'for' if state(status) == 'waiting' else 'waiting for'} {status.waiting_for}"


def state(status: Status) -> str:
    if status.loading:
        return "loading"
    return "paused" if status.paused else "ended early" if status.ended_early else status.state


def shown(learners: list[LearnerStatus]) -> list[LearnerStatus]:
    """The learners in the run, and a few that have left. Evicted ones are the last to be hidden."""
    departed = [learner for learner in learners if learner.has_left]
    departed.sort(key=lambda learner: learner.state != "evicted")
    hidden = {learner.name for learner in departed[_DEPARTED_SHOWN:]}
    return [learner for learner in learners if learner.name not in hidden]


def cells(learner: LearnerStatus) -> tuple[str, ...]:
    """A learner's row under `HEADINGS`."""
    return (
        learner.name,
        learner.state,
        str(learner.incarnations),
        _number(learner.batch_size, ","),
        _number(learner.step_seconds, ".3g"),
        _number(learner.tokens_per_second, ",.0f"),
        _number(learner.interval_steps, ".1f"),
        f"{learner.merged_steps:,}",
        f"{learner.wasted_steps:,}",
        "NaN" if learner.has_bad_loss else _number(learner.loss, ".4f"),
        _size(learner.bytes_up),
        _size(learner.bytes_down),
        _size(learner.peak_memory_bytes),
        _number(learner.gpu_use, ".0%"),
    )
