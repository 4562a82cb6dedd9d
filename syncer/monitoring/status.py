"""Builds the document that `skerry status --json` prints."""

import math
from collections.abc import Iterator
from typing import Any

from skerry.common.config.run import Run, Spec
from skerry.syncer.core import batches, policy
from skerry.syncer.core.coordinator import Coordinator
from skerry.syncer.core.membership import OUT_OF_WORK
from skerry.syncer.core.peers import Peer
from skerry.syncer.core.records import Traffic, Usage
from skerry.syncer.core.state import PastTotals, RunState
from . import held_out
from .learner_warnings import NAMES_SHOWN, learner_warnings

Status = dict[str, Any]

NOT_RUNNING = "the syncer, which is not running"


def before_creation(run: Run, live: bool) -> Status:
    return {
        "kind": run.kind,
        "state": "waiting",
        "live": live,
        "paused": False,
        "blown_up": False,
        "stranded": False,
        "ended_early": False,
        "connections": 0,
        "waiting_for": "the first learner" if live else NOT_RUNNING,
        "global_step": 0,
        "progress": 0.0,
        "seconds_left": None,
        "loss": None,
        "tokens": 0,
        "trainable_params": 0,
        "fragments": run.recipe.fragments(0),
        "codec": run.recipe.sync.codecs[0],
        "merge": run.recipe.merge,
        "policy": None,
        "total_batch_size": run.recipe.batch if run.recipe.has_total_batch else None,
        "total_steps": None,
        "interval_steps": {"target": run.recipe.longest_interval, "mean": None},
        "bytes": vars(Traffic()),
        "rows": {"total": 0, "merged": 0, "repeated": 0},
        "dropped_rows": 0,
        "held_out": None,
        "mirror": None,
        "dollars": None,
        "notes": [],
        "warnings": [],
        "learners": [],
    }


def of_fleet(
    run: Run, spec: Spec, core: Coordinator, traffic: Traffic, live: bool, stall: str | None = None
) -> Status:
    state, view, ledger = core.state, core.view, core.state.ledger
    running = live and bool(view.active) and not (view.hold or stall or state.paused)
    waiting_for = (stall or _waiting_for(core)) if live else NOT_RUNNING
    # With no epoch budget, the total is that of the epochs begun.
    begun = max(1, -(-ledger.merged // spec.rows)) * spec.rows if spec.rows else 0
    measured = state.realized_count
    is_in_force = (running and not view.spent) or not measured
    learners = [_learner(name, core, live) for name in sorted({*state.members, *state.careers})]
    warnings = held_out.warnings(state, has_patience=run.recipe.eval.patience is not None)
    evicted = list(state.evicted.items())[-NAMES_SHOWN:]
    warnings += (f"{name} is evicted: {reason}." for name, reason in evicted)
    present = (peer.usage for peer in core.members.peers.values())
    if dropped := state.dropped_rows + sum(it.dropped_rows for it in present):
        warnings.append(
            f"Rows that cannot be trained were dropped {dropped:,} times. `skerry check` names "
            "them, and says why."
        )
    if live and not state.finished:
        targets = [view.interval, *(it.target for it in state.members.values())]
        shortest = len(state.versions) * run.recipe.sync.min_round_interval
        warnings += learner_warnings(learners, max(targets), shortest)
        warnings += _recipe_warnings(run, spec, core)
    progress = core.budget.progress(core.members.peers.values())
    is_stranded = not (state.finished or state.members) and any(
        it.reason == OUT_OF_WORK for it in state.careers.values()
    )
    if is_stranded:
        warnings.append(
            f"The learners' own loops have ended at {progress:.0%} of the budget. Start them "
            "again, with more epochs or steps, or end the run with `skerry finish`."
        )
    return before_creation(run, live) | {
        "paused": state.paused,
        "connections": len(core.members.connected),
        "seconds_left": _seconds_left(core) if running and not state.finished else None,
        "state": "finished" if state.finished else "running" if running else "waiting",
        "waiting_for": None if state.finished else waiting_for,
        "global_step": state.global_step,
        "progress": progress,
        "blown_up": held_out.alarm(state) is not None,
        "stranded": is_stranded,
        "ended_early": state.finished and progress < 1,
        "loss": state.loss,
        "tokens": state.merged_tokens,
        "trainable_params": spec.layout.parameters,
        "fragments": len(state.versions),
        "codec": view.codec if is_in_force and view.pace_setter else state.codec or view.codec,
        "policy": vars(view.policy if is_in_force else state.policy or view.policy),
        **(_batch(core, is_in_force) if spec.rows else {}),
        "interval_steps": {
            "target": view.interval if is_in_force else _tidy(state.target_sum / measured),
            "mean": state.realized_sum / measured if measured else None,
        },
        "bytes": dict(vars(traffic)),
        "rows": {
            "total": core.budget.total_rows or begun,
            "merged": ledger.merged,
            "repeated": ledger.repeated,
        },
        "dropped_rows": dropped,
        "held_out": _held_out(state),
        "notes": [*spec.notes, *filter(None, [policy.remark(run.recipe)])],
        "warnings": warnings,
        "learners": learners,
    }


def _batch(core: Coordinator, is_in_force: bool) -> Status:
    """The steps are those of the whole run, if it all had this batch."""
    rows = core.view.batch.rows if is_in_force else core.state.batch_rows
    if not rows or not (core.view.active or core.state.batch_rows or core.recipe.has_total_batch):
        return {}
    steps = _run_steps(core, rows)
    return {
        "total_batch_size": rows,
        "total_steps": math.ceil(steps) if math.isfinite(steps) else None,
    }


def _run_steps(core: Coordinator, batch_rows: int) -> float:
    by_rows = core.budget.run_rows(core.view.peers) / batch_rows
    return min(by_rows, core.budget.steps_in_rounds(core.view.interval))


def _recipe_warnings(run: Run, spec: Spec, core: Coordinator) -> Iterator[str]:
    view = core.view
    if run.recipe.eval.patience and not spec.eval_rows:
        yield "eval.patience has no effect, since the run measures no held-out loss."
    if spec.rows and view.active and not view.spent:
        steps = _run_steps(core, view.batch.rows)
        yield from batches.advice(run.recipe, view.batch, len(view.active), steps, view.interval)


def _seconds_left(core: Coordinator) -> float | None:
    view = core.view
    if view.pace_setter is None:
        return None
    gap = view.interval / len(core.state.versions) * view.pace_setter.report.step_seconds
    return core.budget.seconds_left(view.active, max(gap, core.recipe.sync.min_round_interval))


def _tidy(value: float) -> float:
    """Rounds to a whole number if it is near one, and else to one decimal."""
    return round(value) if abs(value - round(value)) < 0.05 * value else round(value, 1)


def _held_out(state: RunState) -> Status | None:
    if state.held_out is None or state.best_held_out is None:
        return None
    before = dict(state.base.samples if state.base else ())
    return {
        "loss": state.held_out.loss,
        "step": state.held_out.global_step,
        "base_loss": state.base_loss,
        "best_loss": state.best_held_out.loss,
        "best_step": state.best_held_out.global_step,
        "figures": state.held_out.figures,
        "base_figures": state.base.figures if state.base else {},
        "samples": [
            {"prompt": prompt, "answer": answer, "base_answer": before.get(prompt)}
            for prompt, answer in state.held_out.samples
        ],
    }


def _waiting_for(core: Coordinator) -> str | None:
    view = core.view
    if core.state.paused:
        return "`skerry resume`"
    if reason := view.hold or core.rounds.waiting_for(view):
        return reason
    if evaluator := core.evaluation.evaluator:
        return f"the held-out loss from {evaluator.name}"
    silent = [peer.name for peer in view.peers if peer not in view.active and peer.member.leases]
    if view.spent and silent:
        return "the return of, or the end of the lease of, " + ", ".join(silent)
    return "the learners' next steps" if view.active else "a learner"


def _learner(name: str, core: Coordinator, live: bool) -> Status:
    peer, career = core.members.peers.get(name), core.state.careers.get(name, PastTotals())
    merged_steps = peer.member.merged_steps if peer else 0
    own = peer.usage if peer else Usage()
    usage = own if own.step_seconds else career.last_usage
    activity = _activity(peer, core, live) if peer else career.cause
    is_moving = not live or activity not in ("silent", "idle")
    tokens_per_step = peer.tokens / peer.steps if peer and peer.steps and is_moving else None
    is_silent = live and activity == "silent"
    return {
        "name": name,
        "state": activity,
        "silent_seconds": core.view.now - peer.heard_at if peer and is_silent else None,
        "reason": None if peer else career.reason,
        "incarnations": career.incarnations + bool(peer),
        "merged_steps": career.merged_steps + merged_steps,
        "unmerged_steps": peer.steps - merged_steps if peer else 0,
        "wasted_steps": career.wasted_steps,
        "step_seconds": None if is_silent else usage.step_seconds or None,
        "tokens_per_second": (
            tokens_per_step / own.step_seconds if tokens_per_step and own.step_seconds else None
        ),
        "batch_size": peer.rows_per_step if peer and peer.cursor and live else None,
        "round_trip_seconds": (peer.round_trip_seconds or None) if peer else None,
        "clipped_share": core.rounds.outliers.clipped_share(name),
        "interval_steps": peer.member.interval if peer else career.last_interval,
        "bytes_up": career.bytes_up + own.bytes_up,
        "bytes_down": career.bytes_down + own.bytes_down,
        "peak_memory_bytes": usage.peak_memory or None,
        "gpu_use": usage.gpu_use if peer and not is_silent else None,
        "loss": peer.report.loss if peer else None,
        "has_bad_loss": bool(peer and peer.has_bad_loss),
    }


def _activity(peer: Peer, core: Coordinator, live: bool) -> str:
    if core.state.finished and (not live or peer.report.leaving or peer.is_live(core.view.now)):
        return "finished"
    if not live or not peer.is_live(core.view.now):
        return "silent"
    if not peer.report.ready:
        return "joining"
    return "leaving" if peer.report.leaving else "idle" if peer.report.idle else "training"
