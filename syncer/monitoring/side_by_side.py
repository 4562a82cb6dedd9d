"""Renders several runs as one page, for `skerry report`."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass

from skerry.common.config.publishing import publishable
from skerry.common.config.recipe import Recipe, keys
from skerry.common.status import Status
from . import dashboard, display
from .history import History

_MOST_CHARTS = 8


@dataclass(frozen=True)
class Reported:
    title: str
    recipe: Recipe
    status: Status
    history: History


def page(runs: Sequence[Reported]) -> str:
    facts = [{fact.label: fact for fact in display.facts(run.status)} for run in runs]
    labels = dict.fromkeys(label for own in facts for label in own)
    goals = [run.status.held_out.goal.figure for run in runs if run.status.held_out]
    figures = dict.fromkeys([*goals, *(name for run in runs for name in run.history.held_out)])
    return dashboard.template("side_by_side.html").render(
        runs=runs,
        states=[display.state(run.status) for run in runs],
        facts={label: [own.get(label) for own in facts] for label in labels},
        differences=_differences([publishable(run.recipe) for run in runs]),
        charts={name: _chart(name, runs) for name in list(figures)[:_MOST_CHARTS]},
    )


def _differences(recipes: Sequence[Recipe]) -> dict[str, list[str]]:
    """The keys in which the recipes differ, with each one's value."""

    def shown(value: object) -> str:
        return json.dumps(value, ensure_ascii=False, default=lambda section: dict(section))

    values = {key: [shown(recipe.value_of(key)) for recipe in recipes] for key, _ in keys()}
    return {key: each for key, each in values.items() if len(set(each)) > 1}


def _chart(figure: str, runs: Sequence[Reported]) -> str:
    """A held-out figure over each run's time, as an SVG in base64."""
    from matplotlib.figure import Figure

    axes = (drawing := Figure(figsize=(5.5, 3), layout="constrained")).subplots()
    for number, run in enumerate(runs, 1):
        if (curve := run.history.held_out.get(figure)) and run.history.span:
            minutes = [(point.time - run.history.span[0]) / 60 for point in curve.points]
            values = [point.value for point in curve.points]
            axes.plot(minutes, values, "o-", color=f"C{number - 1}", label=f"run {number}")
    axes.set_xlabel("minutes")
    if axes.lines:
        axes.legend()
    drawing.savefig(svg := io.BytesIO(), format="svg")
    return base64.b64encode(svg.getvalue()).decode()
