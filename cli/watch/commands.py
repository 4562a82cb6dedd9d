"""The commands that watch a run, and steer it."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from skerry.cli.options import AsJson, Directory
from skerry.common.errors import SkerryError
from skerry.common.protocol.messages import Action, Order

app = typer.Typer()

Steered = Annotated[
    str, typer.Argument(metavar="RUN", help="A run directory, an admin.json, or a launched run.")
]


@app.command()
def status(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]", help="A run directory, a join file, a mirror or a launched run."
        ),
    ] = None,
    join: Annotated[Path | None, typer.Option(help="A join file, in place of RUN.")] = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until it is finished.")] = False,
) -> None:
    """Show the status of a live or stopped run. With no RUN, list the launched runs."""
    from .status import list_launched, show

    if run and join:
        raise SkerryError("Give RUN or --join, not both.")
    if run or join:
        show(run or str(join), as_json, watch)
    else:
        list_launched(as_json)


@app.command()
def report(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="A run directory, a mirror or a launched run."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="Default: report.html, in the directory of a single run or else here."),
    ] = None,
) -> None:
    """Write a run's dashboard as one HTML file, or set several runs side by side in one."""
    from skerry.syncer.monitoring import dashboard, side_by_side
    from skerry.syncer.monitoring.history import History
    from . import admin, copies

    reported = []
    for run in runs:
        with copies.opened(source := copies.source_of(run)) as found:
            if found is source and len(runs) == 1:
                out = out or found.path / "report.html"
            recipe, status = found.read().recipe, admin.status_of(found)
            if found is not source:  # The copy does not know whether its run is live.
                with contextlib.suppress(SkerryError):
                    status = admin.status_source(run)()
            (history := History(found.events_file)).update()
        title = recipe.log.name or Path(run).resolve().name
        reported.append(side_by_side.Reported(title, recipe, status, history))
    page = side_by_side.page(reported) if len(runs) > 1 else dashboard.page(title, status, history)
    (out := out or Path("report.html")).write_text(page, encoding="utf-8", errors="replace")
    print(f"Wrote {out}")


def _give(run: str, order: Order) -> int:
    from .admin import steer

    return steer(run, order)


@app.command()
def pause(run: Steered) -> None:
    """Stop training, and merge what is trained. The learners stay, and keep their GPUs."""
    step = _give(run, Order(Action.PAUSE))
    print(f"Paused at global step {step}. Rented machines stay up, and you keep paying for them.")


@app.command()
def resume(run: Steered) -> None:
    """Continue training after `pause` or `finish`."""
    print(f"Resumed at global step {_give(run, Order(Action.RESUME))}.")


@app.command()
def snapshot(run: Steered) -> None:
    """Write a snapshot now, and keep it for `export --step` and `rollback`."""
    print(f"A snapshot of global step {_give(run, Order(Action.SNAPSHOT))} is kept.")


@app.command()
def evict(
    run: Steered, learner: Annotated[str, typer.Argument(help="The learner's name.")]
) -> None:
    """Remove a learner, and refuse its name until `admit`. Its rows are reassigned."""
    print(f"Evicted at global step {_give(run, Order(Action.EVICT, learner))}.")


@app.command()
def admit(
    run: Steered, learner: Annotated[str, typer.Argument(help="The learner's name.")]
) -> None:
    """Lift an eviction, so that a learner of that name may join again."""
    print(f"Admitted at global step {_give(run, Order(Action.ADMIT, learner))}.")


@app.command()
def extend(
    run: Steered,
    epochs: Annotated[float | None, typer.Option(help="The new total.")] = None,
    max_tokens: Annotated[float | None, typer.Option(help="The new total.")] = None,
    max_rounds: Annotated[float | None, typer.Option(help="The new total.")] = None,
    max_steps: Annotated[float | None, typer.Option(help="The new total.")] = None,
) -> None:
    """Raise the budget, even of a finished run. The learning rate follows the new progress."""
    counts = max_tokens, max_rounds, max_steps
    if not all(0 < total < 2**62 for total in (epochs, *counts) if total is not None):
        raise SkerryError("A budget must be a positive number.")
    tokens, rounds, steps = (None if count is None else int(count) for count in counts)
    order = Order(Action.EXTEND, "", epochs, tokens, rounds, steps)
    print(f"Extended at global step {_give(run, order)}.")


@app.command()
def finish(run: Steered) -> None:
    """End the run now, after the learners' work is merged. A launched run then exports."""
    print(f"Finishing from global step {_give(run, Order(Action.FINISH))}.")


@app.command()
def rollback(
    directory: Directory,
    to: Annotated[int, typer.Option(metavar="STEP", min=0, help="A kept snapshot's global step.")],
) -> None:
    """Return a run, live or stopped, to a kept snapshot."""
    from skerry.common.config.run_dir import RunDir
    from .admin import roll_back

    roll_back(RunDir(directory), to)
    print(f"The run is back at global step {to}.")
