"""`skerry demo`: a tiny Llama learns Python's own help text, on two learners, through a kill."""

import json
import time
from pathlib import Path
from pydoc_data.topics import topics

import yaml

from skerry.common.config.recipe_file import load_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.common.status import Status
from . import results, samples
from .fleet import LocalFleet

_ROW_CHARACTERS = 300
_RECIPE = {
    "model": {"name": "model", "init": "random"},
    "tuning": {"method": "full"},
    "data": {"path": "train.jsonl", "eval_path": "test.jsonl", "max_length": 128},
    "train": {"max_tokens": 1_500_000, "total_batch_size": 16, "lr": 3e-3},
    "eval": {"patience": 3},
}


def run_demo(folder: Path | None) -> None:
    folder = folder or Path("skerry-demo") / time.strftime("%Y%m%d-%H%M%S")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise SkerryError(f"{folder} is not empty. Name a new folder with --run-dir.")
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Preparing a tiny Llama and its text in {folder}", flush=True)
    _write_model(folder / "model", _write_rows(folder))
    (folder / "recipe.yaml").write_text(yaml.safe_dump(_RECIPE, sort_keys=False))
    directory = RunDir(folder)
    fleet = LocalFleet(load_recipe(folder / "recipe.yaml"), directory, learners=2, nproc=1)
    fleet.run(_Preemption(fleet))
    results.export_run(directory, folder / "export")
    before = results.score(folder / "export", results.Scoring(before_training=True))
    after = results.score(folder / "export", results.Scoring())
    print(f"Held-out loss: {before.loss:.3f} before, {after.loss:.3f} after")


class _Preemption:
    """Kills the second learner halfway, and says when it is back."""

    def __init__(self, fleet: LocalFleet) -> None:
        self._supervisor = fleet
        self._killed_at: float | None = None
        self._is_back = False

    def __call__(self, status: Status) -> None:
        victim = self._supervisor.learners[1]
        seen = status.learner(victim.name)
        if self._killed_at is None and status.progress >= 0.5:
            print(f"Killing {victim.name} with SIGKILL, as a preemption would.", flush=True)
            self._killed_at = time.monotonic()
            victim.kill()
        elif self._killed_at and seen and seen.incarnations > 1 and not self._is_back:
            self._is_back = True
            seconds = time.monotonic() - self._killed_at
            print(f"{victim.name} is back after {seconds:.0f} s.", flush=True)


def _write_rows(folder: Path) -> list[str]:
    """Returns the training text. Topics overlap, so paragraphs are made distinct first."""
    paragraphs = (part for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    rows = [""]
    for paragraph in dict.fromkeys(" ".join(part.split()) for part in paragraphs):
        if len(rows[-1]) >= _ROW_CHARACTERS:
            rows.append("")
        rows[-1] += paragraph + "\n"
    training = [row for index, row in enumerate(rows) if index % 10]
    for name, texts in (("train.jsonl", training), ("test.jsonl", rows[::10])):
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return training


def _write_model(folder: Path, texts: list[str]) -> None:
    """A config and a tokenizer. `model.init: random` needs no weights."""
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
    samples.write_tiny_llama(folder, texts, **sizes, num_attention_heads=4)
