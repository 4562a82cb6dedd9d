"""Deals the total batch among the learners by their speed, so that their steps take alike long.

The fleet then takes as many steps as one trainer would. The batch grows past the recipe's only
where it must: a learner needs a row, a GPU needs enough rows to fill it, and a sync must fit into
the longest interval.
"""

import math
from collections.abc import Iterator, Sequence

from skerry.common.config.recipe import Recipe
from .peers import Batch, Peer

MOST_GROWTH = 4.0
"""The batch grows at most this far to fill a GPU or to fit a link, and the rate follows as far."""

_NOTICEABLE_GROWTH = 1.25
_FEWEST_STEPS_PER_GROWTH = 50
_FEWEST_STEPS_PER_DRIFT = 3
"""Steps of a run, over learners times interval. docs/measurements.md shows the loss below that."""


def speeds(peers: Sequence[Peer]) -> dict[str, float]:
    """Rows a second. A learner that has not been timed is taken to be an average one."""
    known = {peer.name: peer.rows_per_second for peer in peers if peer.rows_per_second}
    usual = sum(known.values()) / len(known) if known else 1.0
    return {peer.name: known.get(peer.name, usual) for peer in peers}


def parts(peers: Sequence[Peer]) -> list[float]:
    """Each learner's part of the rows that the fleet trains."""
    each = speeds(peers).values()
    fleet_speed = sum(each)
    return [speed / fleet_speed for speed in each]


def effective_size(peers: Sequence[Peer]) -> float:
    """How many equal learners would average their noise as far as these do."""
    return 1 / sum(part**2 for part in parts(peers)) if peers else 1.0


def fewest_rows(busy_rows: int, share: float, total: int) -> int:
    """The fewest rows to deal a learner that `busy_rows` fill, and whose fair share is `share`."""
    return max(1, min(busy_rows, total, round(MOST_GROWTH * share)))


def deal(recipe: Recipe, peers: Sequence[Peer], shortest_step_seconds: float) -> Batch:
    """Sets each learner's `rows_per_step`. It stays as it is while it is near enough."""
    total, fractions, stretch = recipe.batch, parts(peers), 1.0
    if recipe.has_total_batch:
        if all(peer.rows_per_second for peer in peers):
            wanted = shortest_step_seconds * sum(speeds(peers).values()) / total
            stretch = max(1.0, min(wanted, MOST_GROWTH, 1 / max(fractions)))
        _deal_total(total, stretch, dict(zip(peers, fractions, strict=True)))
    else:
        total = max(peer.rows_per_step for peer in peers)  # A trainer's batch is its own.
    # A learner's steps count by its weight in the merges, which is its part of the rows.
    steps_per_row = sum(
        part**2 / peer.rows_per_step for peer, part in zip(peers, fractions, strict=True)
    )
    rows = sum(peer.rows_per_step for peer in peers)
    growth = 1 / (steps_per_row * total) if rows > total else 1.0
    unfilled = sum(_unfilled(peer.rows_per_step, peer.report.busy_rows, total) for peer in peers)
    return Batch(rows, max(1.0, growth), stretch > _NOTICEABLE_GROWTH, int(unfilled))


def expected(recipe: Recipe, learners: int, busy_rows: int, stretch: float = 1.0) -> Batch:
    """What `deal` gives equal learners, whose link asks for steps `stretch` times as long."""
    total = recipe.batch
    if not recipe.has_total_batch:
        return Batch(total * learners, learners)
    stretch = max(1.0, min(stretch, MOST_GROWTH, learners))
    rows = max(round(total * stretch), learners * fewest_rows(busy_rows, total / learners, total))
    unfilled = learners * _unfilled(rows / learners, busy_rows, total)
    return Batch(rows, rows / total, stretch > _NOTICEABLE_GROWTH, int(unfilled))


def _unfilled(rows: float, busy_rows: int, total: int) -> float:
    """The part of a learner that its share leaves idle, and that the whole batch would not."""
    return max(0.0, 1 - rows / max(1, min(busy_rows, total)))


def _deal_total(total: int, stretch: float, fractions: dict[Peer, float]) -> None:
    ideal = {}
    for peer, part in fractions.items():
        fewest = fewest_rows(peer.report.busy_rows, part * total, total)
        ideal[peer] = max(fewest, part * total * stretch) if peer.is_dealt else peer.rows_per_step
    rows = {peer: math.floor(share + 1e-9) for peer, share in ideal.items()}
    spare = max(0, round(total * stretch) - sum(rows.values()))
    for peer in sorted(ideal, key=lambda peer: rows[peer] - ideal[peer])[:spare]:
        rows[peer] += 1
    is_near = all(
        abs(peer.rows_per_step - ideal[peer]) < max(0.75, 0.1 * ideal[peer]) for peer in ideal
    )
    if not is_near or sum(peer.rows_per_step for peer in ideal) != sum(rows.values()):
        for peer, count in rows.items():
            peer.rows_per_step = count


def rate_factor(recipe: Recipe, batch: Batch) -> float:
    """Makes up for a batch that has grown. AdamW's rate goes with the root of its batch."""
    return math.sqrt(min(batch.growth, MOST_GROWTH)) if recipe.has_total_batch else 1.0


def advice(
    recipe: Recipe, batch: Batch, learners: int, steps: float, interval: float
) -> Iterator[str]:
    """Says where a fleet will not give the model that one trainer would. `steps` are the run's."""
    is_noticeable = batch.growth > _NOTICEABLE_GROWTH
    if recipe.has_total_batch and is_noticeable:
        cause = "a sync fits the link" if batch.is_for_link else "each learner has enough to do"
        yield (
            f"The total batch has grown from {recipe.batch:,} to {batch.rows:,} rows, so that "
            f"{cause}. The rate is {rate_factor(recipe, batch):.1f} times the recipe's to make up "
            "for the fewer steps. To choose for yourself, raise train.total_batch_size."
        )
    if batch.spare_learners:
        yield (
            f"{batch.spare_learners} of the {learners} learners add nothing: the batch is too "
            f"small to fill them all, and {learners - batch.spare_learners} would be as fast. Use "
            "fewer, or raise train.total_batch_size."
        )
    if is_noticeable and steps < _FEWEST_STEPS_PER_GROWTH * (batch.growth - 1):
        cure = (
            "Use fewer learners, or more rows"
            if recipe.has_total_batch or recipe.kind.runs_script
            else "Set train.total_batch_size in place of train.batch_size"
        )
        growth = batch.growth if recipe.kind.runs_script else batch.rows / recipe.batch
        yield (
            f"{learners} learners leave too few steps: {math.ceil(steps):,}, where one learner "
            f"takes {round(steps * growth):,}. Expect a worse model. {cure}."
        )
    elif learners > 4 and steps < _FEWEST_STEPS_PER_DRIFT * learners * interval:
        # Learners drift apart between merges, and a run needs steps in which to make up for that.
        fitting = max(4, int(steps / (_FEWEST_STEPS_PER_DRIFT * interval)))
        yield (
            f"{learners} learners are too many for a run of {math.ceil(steps):,} steps at an "
            f"interval of {interval}: much of their compute will be lost. Use about {fitting}, or "
            "more rows, a smaller batch or a higher sync.auto_bytes_per_second."
        )
