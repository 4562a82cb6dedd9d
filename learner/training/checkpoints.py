"""The baseline's checkpoints: `checkpoints/STEP/`, with a file for each shard, or one for all."""

import dataclasses
import hashlib
import json
import logging
import os
import shutil
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from skerry.common import documents
from skerry.common.config.run import Run
from skerry.common.config.run_dir import RunDir
from skerry.learner.device.ranks import Ranks
from skerry.learner.weights import fragments

log = logging.getLogger(__name__)

_FORMAT = "1"


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _as_state(stored: Tensor, stepped: Tensor) -> Tensor | int:
    """A stored value of the optimizer's state, on the device and sharded as its weight is."""
    if stored.dtype == torch.int64:
        return int(stored)
    if stored.ndim == 0 or not hasattr(stepped, "to_local"):
        return stored.to(stepped.device, copy=True)
    sharded = torch.zeros_like(stepped)
    _local(sharded).copy_(stored)
    return sharded


class Checkpoints:
    def __init__(
        self,
        directory: RunDir,
        run: Run,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        ranks: Ranks,
    ) -> None:
        self._named, self._optimizer, self._ranks = fragments.trainable(model), optimizer, ranks
        self._stepped: dict[str, Tensor] = {
            name: tensor
            for group in optimizer.param_groups
            for name, tensor in zip(group["param_names"], group["params"], strict=True)
        }
        """The keys of the optimizer's state. 8-bit AdamW steps flat views of the weights."""
        self.parameters = sum(weight.numel() for weight in self._named.values())
        is_sharded = any(hasattr(weight, "to_local") for weight in self._named.values())
        shard = f"{ranks.rank}-of-{ranks.size}" if is_sharded else "whole"
        self._folder, self._name = directory.path / "checkpoints", f"{shard}.safetensors"
        self._writes, self._seed = is_sharded or ranks.rank == 0, run.recipe.train.seed
        terms = documents.dump(dataclasses.replace(run, id="", skipped={}), without={"amendment"})
        self._identity = {"format": _FORMAT, "run": hashlib.sha256(terms).hexdigest()}

    @torch.no_grad()
    def save(self, steps: int, rows: int, tokens: int) -> None:
        """Every rank calls it. The last checkpoint stays until all have written this one."""
        if self._writes:
            tensors: dict[str, torch.Tensor] = {
                f"weight/{name}": weight for name, weight in self._named.items()
            }
            for name, stepped in self._stepped.items():
                for key, value in self._optimizer.state.get(stepped, {}).items():
                    # 8-bit AdamW counts steps in an int, and all its weights share their code maps.
                    value = value.clone() if key.startswith("qmap") else value
                    tensors[f"{key}/{name}"] = (
                        value if torch.is_tensor(value) else torch.tensor(value)
                    )
            (path := self._folder / str(steps) / self._name).parent.mkdir(
                parents=True, exist_ok=True
            )
            notes = self._identity | {"counts": json.dumps([steps, rows, tokens])}
            own = {name: _local(tensor).detach().contiguous() for name, tensor in tensors.items()}
            safetensors.torch.save_file(own, partial := path.with_suffix(".partial"), notes)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
            documents.sync_folder(path.parent)
        self._ranks.total([0])
        self.remove(but=str(steps))
        self._reseed(steps)

    def remove(self, but: str | None = None) -> None:
        for folder in self._folder.glob("*") if but else [self._folder]:
            if folder.name != but:
                shutil.rmtree(folder, ignore_errors=True)

    @torch.no_grad()
    def load(self) -> tuple[int, int, int]:
        """The steps, rows and tokens of the newest checkpoint that every rank has, or zeros."""
        own = [
            int(path.parent.name)
            for path in self._folder.glob(f"*/{self._name}")
            if self._fits(path)
        ]
        steps = int(min(self._ranks.each(max(own, default=0))))
        if not min(self._ranks.each(steps in own)):
            if self._folder.exists():
                log.warning("The checkpoint is of another recipe or sharding. Starting over.")
            return 0, 0, 0
        with safetensors.safe_open(self._folder / str(steps) / self._name, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                (kind, name), stored = key.split("/", 1), file.get_tensor(key)
                if kind == "weight":
                    _local(self._named[name]).copy_(stored)
                else:
                    stepped = self._stepped[name]
                    self._optimizer.state[stepped][kind] = _as_state(stored, stepped)
            _, rows, tokens = json.loads(file.metadata()["counts"])
        log.info("Resuming the baseline at step %d.", steps)
        self._reseed(steps)
        return steps, rows, tokens

    def _fits(self, path: Path) -> bool:
        with safetensors.safe_open(path, "pt") as file:
            return bool(self._identity.items() <= file.metadata().items())

    def _reseed(self, steps: int) -> None:
        """Seeds dropout by the step, so that a resumed run draws the same masks as an unbroken
        one."""
        torch.manual_seed(hash((self._seed, steps, self._ranks.rank)) % 2**32)
