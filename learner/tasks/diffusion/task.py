"""The diffusion task: a pipeline's denoiser, trained on pictures or clips with captions."""

import dataclasses
import functools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skerry.common.errors import listed, printable
from skerry.common.process import progress
from skerry.learner.artifacts import quantization
from skerry.learner.artifacts.base import prefetch
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.core import rows
from skerry.learner.data import images
from skerry.learner.data.examples import Rows
from skerry.learner.data.image_index import ImageIndex, ImageRow
from skerry.learner.data.images import Size
from skerry.learner.device import parallel, placement
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.precision import compute_dtype
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize
from skerry.learner.tasks import fused
from skerry.learner.tasks.interface import (
    MicroBatch,
    Objective,
    Prepared,
    Survey,
    TaskInterface,
    split,
)
from . import export as diffusion_export
from .latents import Encoded, Latents
from .objective import Denoising, Noised, Process
from .pipelines import Pipeline, PipelineBase
from .tracing import Tracer

_GOLDEN = (5**0.5 - 1) / 2
_SCORED_TOKENS = 4096


@dataclass(frozen=True)
class _Rows(Rows):
    task: "DiffusionTask"
    items: Sequence[ImageRow]

    def __len__(self) -> int:
        return len(self.items)

    def example(self, index: int, seed: int | None) -> Noised:
        latents, item = self.task.latents, self.items[index]
        if seed is None:  # Steps of the golden ratio spread any number of first rows evenly.
            return Noised(latents.get(item), index, (0.5 + index * _GOLDEN) % 1)
        draw = random.Random(seed).random
        return Noised(latents.get(item, draw() < self.task.data.caption_dropout), seed, draw())


class DiffusionTask(TaskInterface):
    def __init__(self, inputs: RunInputs) -> None:
        super().__init__(inputs)
        assert self.recipe.model is not None and self.recipe.data is not None
        self.model, self.data = self.recipe.model, self.recipe.data

    @functools.cached_property
    def _where(self) -> tuple[str, str | None]:
        name = str(self.inputs.folder("model") or self.model.name)
        return name, self.inputs.revision or self.model.revision

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self._base())

    def _base(self) -> PipelineBase:
        return PipelineBase.find(*self._where, self.inputs.trust_remote_code)

    @functools.cached_property
    def latents(self) -> Latents:
        pipeline, device = self.pipeline, placement.local_device()
        dtype = compute_dtype(self.recipe, device)
        model: object = pipeline.base.name, pipeline.base.revision
        if pipeline.base.revision is None:
            model = [(file.name, file.sha256) for file in self.inputs.pinned("model")]
        buckets = pipeline.buckets(self.data)
        tracer = functools.partial(Tracer, pipeline, device, dtype, self.model.kernels)
        return Latents((model, dtype), buckets, tracer)

    def _index_of(self, role: str) -> ImageIndex:
        files = zip(self.inputs.pinned(role), self.inputs.files(role), strict=True)
        return ImageIndex(list(files), self.data)

    @functools.cached_property
    def _all(self) -> ImageIndex:
        return self._index_of("data")

    def _part(self, part: range | None) -> _Rows:
        items = self._all.items
        indexes = range(len(items if part is None else part))
        return _Rows(self, [items[rows.shuffled(len(items), part, index)] for index in indexes])

    def training_rows(self) -> _Rows:
        return self._part(split(len(self._all.items), self.inputs, self.data).training)

    def held_out_rows(self) -> _Rows | None:
        if self.inputs.pinned("eval"):
            return _Rows(self, self._index_of("eval").items)
        part = split(len(self._all.items), self.inputs, self.data).held_out
        return self._part(part) if part else None

    def notes(self) -> list[str]:
        notes, index, held_out = super().notes(), self._all, self.held_out_rows()
        if names := index.unlisted:
            notes.append(f"The metadata leaves out {len(names)} pictures, such as {names[0]}.")
        if folders := index.folders_with_repeats():
            notes.append(
                f"The repeats in these folders' names are not used: {listed(folders)}. An epoch "
                "takes each picture once, so raise train.epochs, or copy pictures to weight them."
            )
        if index.left:
            notes.append(f"These columns are not trained on: {listed(list(index.left))}.")
        trained = {item.identity for item in self.training_rows().items}
        if held_out and (shared := sum(item.identity in trained for item in held_out.items)):
            notes.append(f"{shared:,} of the {len(held_out):,} held-out pictures are also trained.")
        return notes + self._cut_captions

    @functools.cached_property
    def _cut_captions(self) -> list[str]:
        notes, names = [], {item.text(): item.name for item in self._all.items}
        for part, tokenizer, limit in self.pipeline.caption_limits():
            found = tokenizer(list(names), verbose=False)["input_ids"]
            if cut := [
                name for name, ids in zip(names.values(), found, strict=True) if len(ids) > limit
            ]:
                notes.append(
                    f"{len(cut):,} captions, such as that of {cut[0]}, are cut to the {limit} "
                    f"tokens that the text encoder takes from {part}."
                )
        return notes

    def _encode(self, *parts: _Rows | None) -> Encoded:
        """Encodes the rows into the cache, and returns the largest."""
        Process(self.pipeline)  # An unsupported scheduler is refused before the long part.
        items = [item for rows in parts if rows for item in rows.items]
        return self.latents.get(self.latents.fill(items, self.data.caption_dropout > 0))

    def prepare(self, ranks: Ranks, memory: DeviceMemory) -> Prepared:
        largest = self._encode(self.training_rows(), self.held_out_rows())
        memory.release()
        recipe, pipeline = self.recipe, self.pipeline
        dtype = compute_dtype(recipe, memory.device)
        with progress.doing("Loading the model"):
            is_full = recipe.tuning.method == "full"
            model = pipeline.denoiser(recipe, torch.float32 if is_full else dtype)
            if recipe.tuning.method == "qlora":
                quantization.quantize(model, quantization.block_layers(model), dtype, memory.device)
            fused.fuse_adapters(pipeline.tune(model, recipe))
            placed = placement.place_module(recipe, model, ranks, memory)
        objective = Denoising(model, Process(pipeline), memory.device, dtype, largest)
        row_bytes = self._size(largest.tokens, dtype.itemsize).row_bytes
        return Prepared(objective, placed, largest.tokens, row_bytes, pipeline.base.revision)

    def for_scoring(self, what: Trained | Path | None) -> tuple[Objective[Any], MicroBatch]:
        largest, pipeline = self._encode(self.held_out_rows()), self.pipeline
        if isinstance(what, Path):
            model = getattr(diffusion_export.reload(pipeline, what), pipeline.denoiser_name)
        else:
            model = pipeline.denoiser(self.recipe, torch.float32)
            model = what.load_into(pipeline.tune(model, self.recipe)) if what else model
        device = placement.local_device()
        dtype = compute_dtype(self.recipe, device)
        parallel.move_to_device(model.requires_grad_(False), device, dtype)
        objective = Denoising(model, Process(pipeline), device, dtype, largest)
        return objective, MicroBatch(rows=32, tokens=_SCORED_TOKENS)

    def export(self, trained: Trained, folder: Path, options: ExportOptions) -> list[str]:
        return diffusion_export.export(self.pipeline, trained, folder, options)

    def size(self) -> ModelSize:
        buckets = self.pipeline.buckets(self.data)
        tokens = self.latents.tokens(Size(buckets.resolution, buckets.resolution, buckets.frames))
        return self._size(tokens, 4 if self.model.dtype == "float32" else 2)

    def _size(self, tokens: int, width: int) -> ModelSize:
        """Estimates the sizes. Autograd keeps about three values for each that a layer puts out."""
        pipeline, recipe = self.pipeline, self.recipe
        with torch.device("meta"):
            model = pipeline.from_config(pipeline.denoiser_name)
            layers = [
                module
                for module in model.modules()
                if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d)
            ]
            blocks = map(model.get_submodule, quantization.block_layers(model))
            quantized = sum(layer.weight.numel() for layer in blocks)
            pipeline.tune(model, recipe)
        # A UNet begins at the latents' full size, and has a quarter of it at twice the channels.
        first = (model.config.get("block_out_channels") or [0])[0]
        positions = tokens * 256 / pipeline.scale**2
        values = sum(
            len(layer.weight)
            * (positions * min(1, first / min(layer.weight.shape[:2])) ** 2 if first else tokens)
            for layer in layers
        )
        trainable = sum(
            parameter.numel() for parameter in model.parameters() if parameter.requires_grad
        )
        frozen = sum(parameter.numel() for parameter in model.parameters()) - trainable
        frozen_bytes, row_bytes = width * frozen, int(3 * width * values)
        if recipe.tuning.method == "qlora":
            frozen_bytes -= int((width - quantization.BYTES_PER_VALUE) * quantized)
        least = int(0.15 * row_bytes) if model._supports_gradient_checkpointing else None
        return ModelSize(trainable, frozen_bytes, row_bytes, trainable + frozen, tokens, least)

    def prefetch(self) -> Path | None:
        folder = prefetch(*self._where, weights=True, kind=PipelineBase)
        self._encode(self.training_rows(), self.held_out_rows())
        return folder

    def survey(self, examples: int, every_row: bool = False) -> Survey:
        """Decodes every file, and loads no weights."""
        buckets, items = self.pipeline.buckets(self.data), self._all.items
        target = Process(self.pipeline).target
        self.size()
        sizes = []
        with progress.doing("Decoding", len(items)) as work:
            for item in items:
                sizes.append(str(images.load(item, buckets)[0]))
                work.rows += 1
        captions = [item.text() for item in items]
        for item in self._index_of("eval").items if self.inputs.pinned("eval") else ():
            images.load(item, buckets)  # Both raise for a held-out row that is broken.
            item.text()
        rows = zip(items[:examples], captions, sizes, strict=False)
        facts: dict[str, Any] = super().survey(examples).facts | {
            "rows": len(items),
            "usable": len(items),
            "objective": target,
            "buckets": dict(Counter(sizes).most_common()),
            "examples": [
                {"file": item.name, "caption": text, "size": size} for item, text, size in rows
            ],
            "notes": self.notes(),
        }
        lines = [
            *("{file}, {size}: {caption}".format(**example) for example in facts["examples"]),
            "{rows:,} rows: {training_rows:,} to train, {held_out_rows:,} held out".format(**facts),
            *(f"{count:,} at {size}" for size, count in facts["buckets"].items()),
            *facts["notes"],
        ]
        return Survey(facts, list(map(printable, lines)))


class Format1Task(DiffusionTask):
    """The task for a run that began in format 1, which did not look for missing weights."""

    def _base(self) -> PipelineBase:
        return dataclasses.replace(super()._base(), allows_missing_weights=True)
