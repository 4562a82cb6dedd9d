"""Builds a run's status from the coordinator. Nothing here changes the coordinator."""

import copy
import dataclasses
import math
from collections.abc import Iterator

from skerry.common import goals
from skerry.common.config.run import Run, Spec
from skerry.common.protocol.messages import MAX_COMPLETIONS
from skerry.common.status import (
    Completion,
    HeldOut,
    Interval,
    LearnerStatus,
    RowCounts,
    Sample,
    Status,
    Traffic,
)
from skerry.syncer.core import batches, policy
from skerry.syncer.core.coordinator import Coordinator
from skerry.syncer.core.peers import Peer
from skerry.syncer.core.records import Usage
from skerry.syncer.core.state import PastTotals, RunState
from . import held_out
from .learner_warnings import NAMES_SHOWN, learner_warnings

NOT_RUNNING = "the syncer, which is not running"
ENDED_WELL = "finished", "left"
_MOSTLY_TRUNCATED, _MOSTLY_ALIKE = 0.5, 0.9


def before_creation(run: Run, live: bool) -> Status:
    """The status of a run that no learner has joined yet."""
    recipe = run.recipe
    return Status(
        kind=run.kind,
        state="waiting",
        live=live,
        waiting_for="the first learner" if live else NOT_RUNNING,
        fragments=recipe.fragments(0),
        codec=recipe.sync.codecs[0],
        merge=recipe.merge,
        total_batch_size=recipe.batch if recipe.has_total_batch else None,
        interval_steps=Interval(recipe.longest_interval),
    )


def while_loading(last: Status) -> Status:
    """The status of a run whose weights the syncer is reading."""
    if last.is_finished:
        return dataclasses.replace(last, live=True)
    return dataclasses.replace(
        last, live=True, state="waiting", loading=True, waiting_for="the weights to be read"
    )


def of_fleet(
    run: Run, spec: Spec, core: Coordinator, traffic: Traffic, live: bool, stall: str | None = None
) -> Status:
    """`stall` is why the syncer cannot write its log, if it cannot."""
    state, view = core.state, core.view
    is_running = live and bool(view.active) and not (view.hold or stall or state.paused)
    waiting_for = (stall or _waiting_for(core)) if live else NOT_RUNNING
    # Once training has stopped, the settings that it had say more than those of an idle fleet.
    shows_present = (is_running and not view.spent) or not state.realized_count
    progress = core.budget.progress(core.members.peers.values())
    usages = [peer.usage for peer in core.members.peers.values()]
    status = Status(
        kind=run.kind,
        state="finished" if state.finished else "running" if is_running else "waiting",
        live=live,
        paused=state.paused,
        blown_up=held_out.alarm(state) is not None,
        stranded=_is_stranded(state),
        ended_early=state.finished and progress < 1,
        connections=len(core.members.connected),
        waiting_for=None if state.finished else waiting_for,
        global_step=state.global_step,
        progress=progress,
        seconds_left=_seconds_left(core) if is_running and not state.finished else None,
        loss=state.loss,
        figures=state.figures,
        completions=_completions(core),
        failed_groups=state.failed_groups + sum(usage.failed_groups for usage in usages),
        tokens=state.merged_tokens,
        trainable_params=spec.layout.parameters,
        fragments=len(state.versions),
        codec=view.codec if shows_present and view.pace_setter else state.codec or view.codec,
        merge=run.recipe.merge,
        policy=view.policy if shows_present else state.policy or view.policy,
        total_batch_size=run.recipe.batch if run.recipe.has_total_batch else None,
        interval_steps=_interval(core, shows_present),
        bytes=copy.copy(traffic),
        rows=_rows(core, spec.rows),
        dropped_rows=state.dropped_rows + sum(usage.dropped_rows for usage in usages),
        held_out=_held_out(state),
        notes=[*spec.notes, *filter(None, [policy.remark(run.recipe)])],
        learners=[_learner(name, core, live) for name in sorted({*state.members, *state.careers})],
    )
    if spec.rows:
        status = _with_batch(status, core, shows_present)
    return status.with_warnings(*_warnings(status, spec, core))


def _warnings(status: Status, spec: Spec, core: Coordinator) -> Iterator[str]:
    recipe, state = core.recipe, core.state
    yield from held_out.warnings(state, has_patience=recipe.eval.patience is not None)
    for name, reason in list(state.evicted.items())[-NAMES_SHOWN:]:
        yield f"{name} is evicted: {reason}."
    if status.dropped_rows:
        yield (
            f"Rows that cannot be trained were dropped {status.dropped_rows:,} times. "
            "`skerry check` names them, and says why."
        )
    yield from _reward_warnings(status)
    if status.live and not state.finished:
        targets = [core.view.interval, *(member.target for member in state.members.values())]
        shortest_seconds = status.fragments * recipe.sync.min_round_interval
        recent = {name: peer.recent_interval for name, peer in core.members.peers.items()}
        yield from learner_warnings(status.learners, max(targets), shortest_seconds, recent)
        yield from _recipe_warnings(spec, core)
    if status.stranded:
        yield (
            f"The learners' own loops have ended at {status.progress:.0%} of the budget. Start "
            "them again, with more epochs or steps, or end the run with `skerry finish`."
        )


def _reward_warnings(status: Status) -> Iterator[str]:
    if status.failed_groups:
        yield (
            f"A reward has failed on {status.failed_groups:,} prompts, which were not trained. "
            "The learners' logs say why."
        )
    if status.held_out and (share := status.held_out.figures.get(goals.FAILED)):
        yield f"A reward has failed on {share:.0%} of the held-out rows, which are left out."
    if (share := status.figures.get(goals.TRUNCATED, 0)) > _MOSTLY_TRUNCATED:
        yield (
            f"{share:.0%} of the completions are cut off. Allow more tokens, or leave those out "
            "of the loss with mask_truncated_completions."
        )
    if (share := status.figures.get(goals.NO_VARIANCE, 0)) > _MOSTLY_ALIKE:
        yield (
            f"For {share:.0%} of the prompts all completions get the same reward, which teaches "
            "nothing. The task is learnt, or too hard, or the reward never matches."
        )


def _recipe_warnings(spec: Spec, core: Coordinator) -> Iterator[str]:
    recipe, view = core.recipe, core.view
    if recipe.eval.patience and not spec.eval_rows:
        yield "eval.patience has no effect, since the run scores no held-out rows."
    if spec.rows and view.active and not view.spent:
        steps = _run_steps(core, view.batch.rows)
        yield from batches.advice(recipe, view.batch, len(view.active), steps, view.interval)


def _is_stranded(state: RunState) -> bool:
    if state.finished or state.members:
        return False
    return any(career.ran_out_of_work for career in state.careers.values())


def _completions(core: Coordinator) -> list[Completion]:
    """Those of the first learners, or else those that the last measurement has stored."""
    recent = [own for peer in core.members.peers.values() for own in peer.completions]
    stored = core.state.held_out.completions if core.state.held_out else ()
    return recent[:MAX_COMPLETIONS] or list(stored)


def _rows(core: Coordinator, rows_per_epoch: int) -> RowCounts:
    ledger, total = core.state.ledger, core.budget.total_rows or 0
    if total or not rows_per_epoch:
        return RowCounts(total, ledger.merged, ledger.repeated)
    epoch = max(1, math.ceil(ledger.merged / rows_per_epoch))
    return RowCounts(epoch * rows_per_epoch, ledger.merged, ledger.repeated, epoch)


def _interval(core: Coordinator, shows_present: bool) -> Interval:
    state, rounds = core.state, core.state.realized_count
    return Interval(
        target=core.view.interval if shows_present else _tidy(state.target_sum / rounds),
        mean=state.realized_sum / rounds if rounds else None,
    )


def _tidy(value: float) -> float:
    """Rounds to a whole number if one is near, and else to one decimal."""
    return round(value) if abs(value - round(value)) < 0.05 * value else round(value, 1)


def _with_batch(status: Status, core: Coordinator, shows_present: bool) -> Status:
    """Adds the total batch, and the steps that the whole run would take at that batch."""
    rows = core.view.batch.rows if shows_present else core.state.batch_rows
    if not rows or not (core.view.active or core.state.batch_rows or core.recipe.has_total_batch):
        return status
    steps = _run_steps(core, rows)
    total_steps = math.ceil(steps) if math.isfinite(steps) else None
    return dataclasses.replace(status, total_batch_size=rows, total_steps=total_steps)


def _run_steps(core: Coordinator, batch_rows: int) -> float:
    by_rows = core.budget.run_rows(core.view.peers) / batch_rows
    return min(by_rows, core.budget.steps_in_rounds(core.view.interval))


def _seconds_left(core: Coordinator) -> float | None:
    view = core.view
    if view.pace_setter is None:
        return None
    gap = view.interval / len(core.state.versions) * view.pace_setter.report.step_seconds
    return core.budget.seconds_left(view.active, max(gap, core.recipe.sync.min_round_interval))


def _held_out(state: RunState) -> HeldOut | None:
    latest, best, base = state.held_out, state.best_held_out, state.base
    if latest is None or best is None:
        return None
    base_answers = dict(base.samples if base else ())
    return HeldOut(
        loss=latest.loss,
        step=latest.global_step,
        base_loss=state.base_loss,
        best_loss=best.loss,
        best_step=best.global_step,
        figures=latest.figures,
        base_figures=base.figures if base else {},
        goal=latest.goal,
        best_figures=best.figures,
        samples=[
            Sample(prompt, answer, base_answers.get(prompt)) for prompt, answer in latest.samples
        ],
    )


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


def _learner(name: str, core: Coordinator, live: bool) -> LearnerStatus:
    """The totals of the name's earlier incarnations, with those of its present one."""
    career = core.state.careers.get(name, PastTotals())
    past = LearnerStatus(
        name=name,
        state=career.cause,
        reason=career.reason,
        incarnations=career.incarnations,
        merged_steps=career.merged_steps,
        wasted_steps=career.wasted_steps,
        step_seconds=(career.last_usage.step_seconds or None)
        if career.cause in ENDED_WELL
        else None,
        clipped_share=core.rounds.outliers.clipped_share(name),
        interval_steps=career.last_interval,
        bytes_up=career.bytes_up,
        bytes_down=career.bytes_down,
        peak_memory_bytes=career.last_usage.peak_memory or None,
    )
    if (peer := core.members.peers.get(name)) is None:
        return past
    activity, usage = _activity(peer, core, live), peer.usage
    last_timed = usage if usage.step_seconds else career.last_usage
    is_silent = live and activity == "silent"
    is_standing = live and activity in ("silent", "idle")
    return dataclasses.replace(
        past,
        state=activity,
        silent_seconds=core.view.now - peer.heard_at if is_silent else None,
        reason=None,
        incarnations=past.incarnations + 1,
        merged_steps=past.merged_steps + peer.member.merged_steps,
        unmerged_steps=peer.steps - peer.member.merged_steps,
        step_seconds=None if is_silent else last_timed.step_seconds or None,
        tokens_per_second=None if is_standing else _tokens_per_second(peer, usage),
        batch_size=peer.rows_per_step if peer.cursor and live else None,
        round_trip_seconds=peer.round_trip_seconds or None,
        interval_steps=peer.member.interval,
        bytes_up=past.bytes_up + usage.bytes_up,
        bytes_down=past.bytes_down + usage.bytes_down,
        peak_memory_bytes=last_timed.peak_memory or None,
        gpu_use=None if is_silent else last_timed.gpu_use,
        loss=peer.report.loss,
        has_bad_loss=peer.has_bad_loss,
    )


def _tokens_per_second(peer: Peer, usage: Usage) -> float | None:
    if not (peer.tokens and peer.steps and usage.step_seconds):
        return None
    return peer.tokens / peer.steps / usage.step_seconds


def _activity(peer: Peer, core: Coordinator, live: bool) -> str:
    if core.state.finished and (not live or peer.report.leaving or peer.is_live(core.view.now)):
        return "finished"
    if not live or not peer.is_live(core.view.now):
        return "silent"
    if not peer.report.ready:
        return "joining"
    return "leaving" if peer.report.leaving else "idle" if peer.report.idle else "training"
