"""The run's durable state without its tensors, with the row ledger. Only records change it.

The field names are the stored format of a snapshot's manifest.
"""

from dataclasses import dataclass, field
from statistics import median_low

from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_sections import BUDGETS
from skerry.common.protocol.messages import Lease
from skerry.common.status import Policy, Traffic
from . import records

Span = tuple[int, int]


@dataclass
class Ledger:
    """Rows run over all epochs. Each is never leased, returned, in a queue, or merged."""

    next_row: int = 0
    """No row from here on was ever leased."""
    returned: list[Span] = field(default_factory=list)
    """Sorted, and neither overlapping nor touching."""
    merged: int = 0
    """Rows whose update every fragment holds."""
    repeated: int = 0
    """Rows that a learner trained, and that were lost with it before all fragments held them."""

    def free(self, total: int) -> list[Span]:
        return [*self.returned, (self.next_row, total)] if self.next_row < total else self.returned

    def take(self, start: int, stop: int) -> None:
        """Remove rows from the front of a free span."""
        if start == self.next_row:
            self.next_row = stop
            return
        index = [first for first, _ in self.returned].index(start)
        end = self.returned[index][1]
        self.returned[index : index + 1] = [(stop, end)] if stop < end else []

    def give_back(self, start: int, stop: int) -> None:
        spans: list[Span] = []
        for first, last in sorted([*self.returned, (start, stop)]):
            if spans and spans[-1][1] == first:
                first = spans.pop()[0]
            spans.append((first, last))
        self.returned = spans


_TIMELINES_KEPT = 256
_DEPARTED_KEPT = 256


@dataclass
class LastPush:
    """A learner's last merged push of one fragment."""

    sequence: int = 0
    version: int = 0
    """The version that this push went into."""
    steps: int = 0
    tokens: int = 0
    cursor: int = 0
    weight: float = 0.0
    final: bool = False


@dataclass
class Member:
    """One incarnation of a learner."""

    name: str
    instance: str
    incarnation: int
    shares: list[LastPush]
    """The last merged push of each fragment."""
    leases: list[Lease] = field(default_factory=list)
    """The rows that some fragment still lacks, in the order in which the learner trains them."""
    queue_end: int = 0
    usage: records.Usage = field(default_factory=records.Usage)
    """What the learner had reported at its last merged push."""
    interval: float | None = None
    """The learner's steps between two merges of a fragment, smoothed."""
    target: float = 0.0
    """The interval that was in force at those merges, smoothed alike."""
    joined_at: int = 0
    """The global step at which this incarnation began."""

    @property
    def merged_steps(self) -> int:
        return min(last.steps for last in self.shares)

    @property
    def merged_tokens(self) -> int:
        return min(last.tokens for last in self.shares)

    def rows_between(self, low: int, high: int | None = None) -> int:
        high = self.queue_end if high is None else high
        return sum(max(0, min(high, lease.end) - max(low, lease.position)) for lease in self.leases)

    def remove(self, low: int, high: int) -> list[Lease]:
        """Cut the positions `low:high` out of the queue, and return them."""
        cut = [part for lease in self.leases if (part := lease.between(low, high))]
        if cut:
            parts = [
                p for lease in self.leases for p in (lease.between(0, low), lease.between(high))
            ]
            self.leases = [part for part in parts if part]
        return cut


@dataclass
class PastTotals:
    """The totals of a name, over all its incarnations that have ended."""

    incarnations: int = 0
    merged_steps: int = 0
    wasted_steps: int = 0
    cause: str = ""
    reason: str = ""
    bytes_up: int = 0
    bytes_down: int = 0
    last_usage: records.Usage = field(default_factory=records.Usage)
    last_interval: float | None = None

    @property
    def ran_out_of_work(self) -> bool:
        return self.reason == records.OUT_OF_WORK


@dataclass
class RunState:
    versions: list[int]
    largest_deltas: list[tuple[float, int]]
    """For each fragment, the largest of its rounds' median pushes: root mean square, and steps."""
    revision: int = 0
    global_step: int = 0
    finished: bool = False
    timeline: int = 0
    past_timelines: list[tuple[int, int]] = field(default_factory=list)
    """Earlier timelines, each with the last of its revisions that this history includes."""
    incarnations: int = 0
    members: dict[str, Member] = field(default_factory=dict)
    careers: dict[str, PastTotals] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)
    merged_tokens: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    progress: float = 0.0
    loss: float | None = None
    target_sum: float = 0.0
    realized_sum: float = 0.0
    realized_count: int = 0
    held_out: records.Evaluated | None = None
    best_held_out: records.Evaluated | None = None
    base_loss: float | None = None
    paused: bool = False
    stopping: bool = False
    """Told to finish, whatever is left of the budget."""
    extensions: dict[str, int | float] = field(default_factory=dict)
    """Budgets that an operator has raised, by their keys in the recipe's `train`."""
    codec: str | None = None
    """The codec of the last push that was not a final one."""
    dropped_rows: int = 0
    """The rows that incarnations which have ended could not train."""
    evicted: dict[str, str] = field(default_factory=dict)
    """The names that are refused, each with the reason."""
    base: records.Evaluated | None = None
    """The measurement before any round."""
    lowest_since_pause: float | None = None
    """The lowest held-out loss since, and with, the last one that paused the run."""
    measurements_since_best: int = 0
    policy: Policy | None = None
    batch_rows: int = 0
    """This and the policy are those of the last round with new work."""
    figures: dict[str, float] = field(default_factory=dict)
    failed_groups: int = 0
    """Of the incarnations that have ended."""

    @classmethod
    def initial(cls, fragments: int) -> "RunState":
        return cls([0] * fragments, [(0.0, 0)] * fragments)

    def includes(self, timeline: int, revision: int) -> bool:
        """Whether all that a learner has seen is part of this history. Timeline 0 is nothing."""
        if timeline == self.timeline:
            return revision <= self.revision
        return timeline == 0 or revision <= dict(self.past_timelines).get(timeline, -1)

    def largest_delta(self, fragment: int, steps: int) -> float:
        """The longest that the fragment's median push has been, scaled up if `steps` are more."""
        rms, own_steps = self.largest_deltas[fragment]
        return rms * max(1.0, steps / max(1, own_steps))

    def budgeted(self, recipe: Recipe) -> Recipe:
        """The recipe with the larger of each budget and its extension."""
        train = recipe.train
        raised = {
            key: max(total, getattr(train, key) or 0) for key, total in self.extensions.items()
        }
        return recipe.model_copy(update={"train": train.model_copy(update=raised)})

    def apply(self, entry: records.Entry) -> None:
        match record := entry.record:
            case records.Started():
                self.close_timeline()
                self.timeline, self.finished = record.timeline, record.finished
            case records.Joined():
                self.incarnations += 1
                shares = [LastPush() for _ in self.versions]
                member = Member(record.name, record.instance, self.incarnations, shares)
                member.joined_at = self.global_step
                self.members[record.name] = member
            case records.Ended():
                self.end(record)
            case records.Leased():
                self._lease(record)
            case records.Merged():
                self._merge(record)
            case records.Evaluated():
                self._evaluate(record)
            case records.Finished():
                self.finished, self.progress = True, self.progress if self.stopping else 1.0
            case records.Steered():
                self._steer(record)
        self.revision, self.traffic = entry.revision, entry.traffic

    def _steer(self, record: records.Steered) -> None:
        if record.action == "evict":
            self.evicted[record.learner] = "an operator has evicted it"
        elif record.action == "admit":
            self.evicted.pop(record.learner, None)
            if (career := self.careers.get(record.learner)) and career.cause == "evicted":
                career.cause, career.reason = "left", "it was evicted, and may join again"
        elif record.action == "pause":
            self.paused = True
        elif record.action == "finish":
            self.paused, self.stopping = False, True
        else:
            self.paused = self.paused and record.action == "extend"
            if self.finished or self.stopping:
                self.measurements_since_best = 0
            self.stopping = self.finished = False
            for key in BUDGETS:
                if total := getattr(record, key):
                    self.extensions[key] = total

    def keep_orders_of(self, newer: "RunState") -> None:
        """Keeps pauses, extensions and evictions through a rollback."""
        self.paused, self.extensions, self.evicted = newer.paused, newer.extensions, newer.evicted
        self.careers |= {
            name: career for name, career in newer.careers.items() if name in self.evicted
        }

    def close_timeline(self) -> None:
        if self.timeline:
            self.past_timelines.append((self.timeline, self.revision))
            del self.past_timelines[:-_TIMELINES_KEPT]
        self.timeline = 0

    def end(self, record: records.Ended) -> None:
        member = self.members.pop(record.name)
        self.dropped_rows += member.usage.dropped_rows
        self.failed_groups += member.usage.failed_groups
        self.ledger.repeated += member.rows_between(0, record.cursor)
        for lease in member.leases:
            self.ledger.give_back(lease.start, lease.start + lease.count)
        career = self.careers.pop(record.name, PastTotals())
        career.incarnations += 1
        career.merged_steps += member.merged_steps
        career.wasted_steps += record.steps - member.merged_steps
        career.cause, career.reason = record.cause, record.reason
        career.bytes_up += member.usage.bytes_up
        career.bytes_down += member.usage.bytes_down
        if member.usage.step_seconds:
            career.last_usage, career.last_interval = member.usage, member.interval
        self.careers[record.name] = career
        if record.cause == "evicted":
            self.evicted.setdefault(record.name, record.reason)
        if len(self.careers) > _DEPARTED_KEPT:
            del self.careers[next(iter(self.careers))]

    def _evaluate(self, record: records.Evaluated) -> None:
        self.held_out = record
        if record.has_blown_up:
            self.paused, self.lowest_since_pause = True, record.loss
        elif self.lowest_since_pause is not None and record.loss is not None:
            self.lowest_since_pause = min(self.lowest_since_pause, record.loss)
        if record.is_out_of_patience:
            self.stopping = True
        self.measurements_since_best += 1
        if record.global_step == 0:
            self.base, self.base_loss = record, record.loss
        best, cost = self.best_held_out, record.goal.cost
        is_lowest = best is None or cost(record) < cost(best)
        if is_lowest if record.is_best is None else record.is_best:
            self.best_held_out, self.measurements_since_best = record, 0

    def _lease(self, record: records.Leased) -> None:
        for name, low, high in record.releases:
            for lease in self.members[name].remove(low, high):
                self.ledger.give_back(lease.start, lease.start + lease.count)
        for name, start, stop in record.grants:
            member = self.members[name]
            self.ledger.take(start, stop)
            member.leases.append(Lease(member.queue_end, start, stop - start))
            member.queue_end += stop - start

    def _merge(self, record: records.Merged) -> None:
        fragment = record.fragment
        self.versions[fragment] += 1
        self.global_step, self.progress = record.global_step, record.progress
        for push in record.pushes:
            member = self.members[push.name]
            self.merged_tokens -= member.merged_tokens
            member.shares[fragment] = LastPush(
                push.sequence,
                self.versions[fragment],
                push.steps,
                push.tokens,
                push.cursor,
                push.weight,
                push.final,
            )
            self.merged_tokens += member.merged_tokens
            member.usage = push.usage
            self.codec = self.codec if push.final else push.codec
            if push.sequence > 1 and not push.final:
                last = member.interval or push.new_steps
                member.interval = last + 0.1 * (push.new_steps - last)
                member.target += (0.1 if member.target else 1) * (
                    record.target_steps - member.target
                )
            covered = member.remove(0, min(last.cursor for last in member.shares))
            self.ledger.merged += sum(lease.count for lease in covered)
        # The lower median, so that no single learner can raise the limit that is set by it.
        if sizes := [
            (push.rms, push.new_steps) for push in record.pushes if push.rms and not push.is_clipped
        ]:
            self.largest_deltas[fragment] = max(self.largest_deltas[fragment], median_low(sizes))
        self.figures = record.figures or self.figures
        if record.loss is not None:
            self.loss = record.loss
        elif losses := [push.loss for push in record.pushes if push.loss is not None]:
            self.loss = sum(losses) / len(losses)
        if not all(push.final for push in record.pushes) or not self.batch_rows:
            self.policy, self.batch_rows = record.policy, record.batch_rows
        if record.realized_steps is not None:
            self.realized_sum += record.realized_steps
            self.target_sum += record.target_steps
            self.realized_count += 1
