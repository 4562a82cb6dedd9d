"""Logging to TensorBoard and to Weights & Biases. Neither can stall or stop a run."""

import importlib.util
import logging
import textwrap
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from skerry.common.config.publishing import publishable
from skerry.common.config.recipe import Recipe
from skerry.common.config.run import Run
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError, first_line
from skerry.common.status import Status
from . import display, metrics

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 5.0
_CLOSE_SECONDS = 8.0


class Tracker(Protocol):
    def __init__(self, run: Run, directory: RunDir) -> None: ...
    def write(self, step: int, figures: dict[str, float]) -> None: ...
    def write_texts(self, name: str, step: int, rows: list[dict[str, str]]) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, run: Run, directory: RunDir) -> None:
        from tensorboard.summary import Writer
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = Writer(str(directory.path / "tensorboard"))
        self._texts = EventFileWriter(str(directory.path / "tensorboard"), filename_suffix=".text")

    def write(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def write_texts(self, name: str, step: int, rows: list[dict[str, str]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.text.summary_v2 import text_pb

        for index, row in enumerate(rows):
            # Indented, so that nothing in it is read as Markdown.
            text = textwrap.indent("\n\n".join(row.values()), "    ")
            summary = text_pb(f"{name}/{index}", text)
            self._texts.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._texts.flush()

    def close(self) -> None:
        self._writer.close()
        self._texts.close()


class WeightsAndBiases:
    def __init__(self, run: Run, directory: RunDir) -> None:
        import wandb

        # A tag may have only 64 characters, so the name goes in the group and in the config.
        name = run.recipe.log.name or directory.path.resolve().name
        self._run: Any = wandb.init(
            project=run.recipe.log.wandb_project,
            entity=run.recipe.log.wandb_entity,
            id=run.id,
            resume="allow",
            name=name[:128],
            group=name[:128],
            config={"name": name, **publishable(run.recipe).model_dump(mode="json")},
            dir=directory.path,
            settings=wandb.Settings(console="off", x_disable_meta=True, disable_git=True),
        )
        # Its own step cannot go back, and the global step does in a rollback.
        self._run.define_metric("*", step_metric="global_step")

    def write(self, step: int, figures: dict[str, float]) -> None:
        self._run.log(figures)

    def write_texts(self, name: str, step: int, rows: list[dict[str, str]]) -> None:
        import wandb

        table = wandb.Table(["global_step", *rows[0]], [[step, *row.values()] for row in rows])
        self._run.log({name: table, "global_step": step})

    def close(self) -> None:
        self._run.finish()


def wanted(recipe: Recipe) -> dict[str, type[Tracker]]:
    """The recipe's trackers, by the name of the package that each needs."""
    trackers: dict[str, type[Tracker]] = {}
    if recipe.log.tensorboard:
        trackers["tensorboard"] = TensorBoard
    if recipe.log.wandb_project:
        trackers["wandb"] = WeightsAndBiases
    return trackers


def require_packages(recipe: Recipe) -> None:
    for name in wanted(recipe):
        if importlib.util.find_spec(name) is None:
            raise SkerryError(f"The recipe's log section needs `pip install {name}`.")


class Trackers:
    """Runs a thread for each tracker, which samples the status."""

    def __init__(self, run: Run, directory: RunDir, status: Callable[[], Status]) -> None:
        self._run, self._directory, self._status = run, directory, status
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._follow, args=item, daemon=True)
            for item in wanted(run.recipe).items()
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS)

    def _follow(self, name: str, kind: type[Tracker]) -> None:
        try:
            tracker, last, is_over = kind(self._run, self._directory), None, False
            while not is_over:
                is_over, status = self._closed.wait(_SAMPLE_SECONDS), self._status()
                _write_news(tracker, status, last)
                last = status
            tracker.close()
        except Exception as error:  # Each library has failures of its own.
            log.warning("Logging to %s has stopped: %s", name, first_line(error))


def _write_news(tracker: Tracker, status: Status, last: Status | None) -> None:
    """Writes the status, unless the run has not moved since the last one."""
    held_out = status.held_out
    has_new_measurement = last is None or last.held_out != held_out
    has_moved = last is None or (last.global_step, last.state) != (status.global_step, status.state)
    if not (has_moved or has_new_measurement):
        return
    figures = {name: gauge.value for name, gauge in metrics.of_run(status).items()}
    figures |= {f"bytes_{kind}": size for kind, size in vars(status.bytes).items()}
    figures |= {f"training/{name}": value for name, value in status.figures.items()}
    if held_out:
        figures |= {f"held_out/{name}": value for name, value in held_out.figures.items()}
    tracker.write(status.global_step, figures)
    if held_out and held_out.samples and has_new_measurement:
        rows = [{"prompt": sample.prompt, "answer": sample.answer} for sample in held_out.samples]
        tracker.write_texts("samples", held_out.step, rows)
    if status.completions and has_new_measurement:
        rows = [
            {"prompt": own.prompt, "completion": own.text, "rewards": display.rewards(own)}
            for own in status.completions
        ]
        tracker.write_texts("completions", status.global_step, rows)
