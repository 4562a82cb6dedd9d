"""Caches latents and text embeddings on disk, for all runs on this machine."""

import gc
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from skerry.common import documents
from skerry.common.config.cache import cache_folder, touch
from skerry.common.errors import SkerryError
from skerry.common.process import progress
from skerry.learner.data import images
from skerry.learner.data.image_index import ImageRow
from skerry.learner.data.images import Buckets, Size
from .tracing import Tracer

_FORMAT = 1


@dataclass(frozen=True)
class Encoded:
    sample: Tensor
    condition: dict[str, Any]
    size: Size
    tokens: int


def _digest(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def _save(path: Path, value: Any) -> None:
    """Nested values as JSON in the file's header, which names the tensors among them."""
    tensors: dict[str, Tensor] = {}

    def set_aside(leaf: Any) -> dict[str, str]:
        if not isinstance(leaf, Tensor):
            raise SkerryError(f"The pipeline gives its denoiser a {type(leaf).__name__} to keep.")
        tensors[name := str(len(tensors))] = leaf.detach().cpu().contiguous().clone()
        return {"$tensor": name}

    outline = json.dumps(value, default=set_aside)
    documents.replace_file(path, safetensors.torch.save(tensors, {"outline": outline}))


def _load(path: Path) -> Any:
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(
            file.metadata()["outline"],
            object_hook=lambda node: (
                file.get_tensor(node["$tensor"]) if "$tensor" in node else node
            ),
        )


class Latents:
    def __init__(self, model: object, buckets: Buckets, tracer: Callable[[], Tracer]) -> None:
        """`model` identifies the encoders in the cache key. `tracer` is called only on a miss."""
        self._folder = cache_folder() / "latents" / _digest(_FORMAT, model, buckets)
        self._buckets, self._make_tracer = buckets, tracer
        self._tracer: Tracer | None = None

    def _latent_path(self, item: ImageRow) -> Path:
        return self._folder / f"picture-{_digest(item.identity)}.safetensors"

    def _condition_path(self, caption: str, size: Size) -> Path:
        return self._folder / f"caption-{_digest(caption, str(size))}.safetensors"

    def _encoders(self) -> Tracer:
        self._tracer = self._tracer or self._make_tracer()
        return self._tracer

    def fill(self, items: Sequence[ImageRow], with_empty_captions: bool) -> ImageRow:
        """Encode what is missing, and free the encoders. Returns the item with the most tokens.

        The processes of one machine share the work.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        touch(self._folder)
        rank, ranks = (
            int(os.environ.get(*variable))
            for variable in (("LOCAL_RANK", 0), ("LOCAL_WORLD_SIZE", 1))
        )
        first, tokens = rank * len(items) // ranks, {}
        with progress.doing("Encoding", len(items)) as work:
            for item in [*items[first:], *items[:first]]:
                tokens[item] = self._fill(item, with_empty_captions)
                work.rows += 1
        self._tracer = None
        gc.collect()
        return max(items, key=tokens.__getitem__)

    def _fill(self, item: ImageRow, with_empty_caption: bool) -> int:
        path = self._latent_path(item)
        if not path.exists():
            tracer = self._encoders()
            with FileLock(self._folder / f"{path.stem[-2:]}.lock"):
                if not path.exists():
                    size, pixels = images.load(item, self._buckets)
                    sample = tracer.encode(pixels, size)
                    if not bool(torch.isfinite(sample).all()):
                        raise SkerryError(f"The autoencoder makes NaN of {item.name}.")
                    _save(path, {"sample": sample, "size": vars(size)})
        with safetensors.safe_open(path, "pt") as file:
            size = Size(**json.loads(file.metadata()["outline"])["size"])
        for caption in [item.text(), ""] if with_empty_caption else [item.text()]:
            if not (path := self._condition_path(caption, size)).exists():
                _save(path, self._encoders().condition(caption, size))
        return self.tokens(size)

    def tokens(self, size: Size) -> int:
        """A patch of 16 x 16 pixels in one frame of the latents counts as one."""
        frames = ((size.frames or 1) - 1) // self._buckets.frame_stride + 1
        return max(1, size.width * size.height * frames // 256)

    def get(self, item: ImageRow, without_caption: bool = False) -> Encoded:
        stored = _load(self._latent_path(item))
        size = Size(**stored["size"])
        condition = _load(self._condition_path("" if without_caption else item.text(), size))
        return Encoded(stored["sample"], condition, size, self.tokens(size))
