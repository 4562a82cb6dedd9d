"""Lets a trainer save a model of a library of its own, and finds the run's weights in the files.

sentence-transformers, for one, writes a folder for each module, under other names than the
parameters have. So each parameter is stamped with its number while the trainer saves.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from skerry.learner.weights import fragments

_FIRST_STAMP = 2**20
"""float32 holds the whole numbers from here on exactly, and no weight is so large."""

Places = dict[str, dict[str, str]]
"""For each file of weights, the parameter's name under each of its keys."""


@contextlib.contextmanager
def _stamped(weights: list[Tensor]) -> Iterator[None]:
    firsts = [fragments.local(weight)[:1] for weight in weights]
    values = [first.clone() for first in firsts]
    try:
        for number, first in enumerate(firsts):
            first.fill_(_FIRST_STAMP + number)
        yield
    finally:
        for first, value in zip(firsts, values, strict=True):
            first.copy_(value)


def save(trainer: Any, folder: Path) -> Places:
    """Saves the model to `folder`, without the weights that train. Returns where those belong."""
    weights = fragments.trainable(trainer.model)
    if any(hasattr(weight, "to_local") for weight in weights.values()):
        raise ValueError("a sharded model cannot be saved by one rank")
    with _stamped(list(weights.values())):
        trainer.save_model(str(folder), _internal_call=True)
    (folder / "training_args.bin").unlink(missing_ok=True)
    names = {float(_FIRST_STAMP + number): name for number, name in enumerate(weights)}
    places: Places = {}
    for path in folder.rglob("*.safetensors"):
        others, own = {}, places.setdefault(str(path.relative_to(folder)), {})
        for key, tensor in safetensors.torch.load_file(path).items():
            name = names.get(tensor.flatten()[:1].sum().item())
            if name and weights[name].shape == tensor.shape:
                own[key] = name
            else:
                others[key] = tensor.clone()
        safetensors.torch.save_file(others, path)
    if lacking := weights.keys() - {name for own in places.values() for name in own.values()}:
        raise ValueError(f"the trainer does not save {min(lacking)} as it is")
    return places


def fill(folder: Path, places: Places, tensors: dict[str, torch.Tensor]) -> None:
    """Writes the run's weights into what `save` has left."""
    for path in folder.rglob("*.safetensors"):
        own = places.get(str(path.relative_to(folder)), {})
        saved = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}
        for key, name in own.items():
            is_tied = any(tensors[name] is other for other in saved.values())
            saved[key] = tensors[name].clone() if is_tied else tensors[name]
        safetensors.torch.save_file(saved, path, {"format": "pt"})
