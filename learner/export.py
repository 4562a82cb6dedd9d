"""Writing a run's result as a folder that stock transformers or peft loads."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch

from ..common import documents
from ..common.errors import SkerryError
from .trained import Trained

RUN_FILE = "skerry.json"
"""The run behind an export. It lets `skerry eval` find the held-out rows."""


def export(trained: Trained, out: Path, merge: bool, trust_remote_code: bool) -> None:
    recipe = trained.run.recipe
    with _staged(out) as folder:
        if recipe.task == "custom":
            safetensors.torch.save_file(trained.tensors, folder / "model.safetensors")
        else:
            inputs = trained.inputs(trust_remote_code)
            model = trained.model(inputs)
            if merge and recipe.tuning.method == "lora":
                model = model.merge_and_unload()
            model.save_pretrained(folder)
            inputs.tokenizer.save_pretrained(folder)
        (folder / RUN_FILE).write_bytes(documents.dump(trained.run, indent=2))


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` once it is complete. Only an earlier export is replaced."""
    out = out.resolve()
    if out.exists() and not (out / RUN_FILE).exists() and (out.is_file() or any(out.iterdir())):
        raise SkerryError(f"{out} exists, and is not an earlier export. Name another folder.")
    out.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=".partial-", dir=out))
    try:
        yield stage
        # Weights of another kind would be loaded in place of the new ones. Other files stay.
        for pattern in ("adapter_*", "model*.safetensors*", "config.json"):
            for old in out.glob(pattern):
                old.unlink()
        for file in stage.iterdir():
            file.replace(out / file.name)
    finally:
        shutil.rmtree(stage)
