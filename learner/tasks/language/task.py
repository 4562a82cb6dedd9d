"""The causal language-model task."""

import functools
from pathlib import Path
from typing import Any

import torch

from skerry.common.errors import SkerryError
from skerry.learner.artifacts import quantization
from skerry.learner.artifacts.base import Base, prefetch
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data import chat_template
from skerry.learner.data.row_cache import RowCache, TextCutter
from skerry.learner.data.tokenized import Dataset, Encoder
from skerry.learner.device import parallel, placement
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.precision import compute_dtype
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize
from skerry.learner.tasks.interface import MicroBatch, Objective, Prepared, TaskInterface
from . import export as language_export
from . import loading, models
from .head_loss import CHUNK_TOKENS
from .objective import CausalLM

_SCORED_TOKENS = 2048


class LanguageTask(TaskInterface):
    def __init__(self, inputs: RunInputs) -> None:
        super().__init__(inputs)
        assert self.recipe.model is not None and self.recipe.data is not None
        self.model, self.data = self.recipe.model, self.recipe.data
        self._revision = inputs.revision or self.model.revision

    @functools.cached_property
    def _model_name(self) -> str:
        return str(self.inputs.folder("model") or self.model.name)

    @functools.cached_property
    def base(self) -> Base:
        return Base.find(self._model_name, self._revision, self.inputs.trust_remote_code)

    @property
    def revision(self) -> str | None:
        return self.base.revision

    def prefetch(self) -> Path:
        folder = prefetch(self._model_name, self._revision, self.model.init == "pretrained")
        self.training_rows().require_targets()
        return folder

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.base.tokenizer()

    @functools.cached_property
    def encoder(self) -> Encoder:
        limit = getattr(self.base.config().get_text_config(), "max_position_embeddings", None)
        choice, has_own = self.data.chat_template, bool(self.tokenizer.chat_template)
        text: str | None
        if files := self.inputs.files("template"):
            text = files[0].read_text(encoding="utf-8-sig")
        elif choice in chat_template.BUILT_IN:
            text = chat_template.built_in(choice, self.tokenizer)
        elif choice in ("auto", "none"):
            text = None if has_own else chat_template.built_in("plain", self.tokenizer)
        elif not (text := Base.find(choice, None, False).tokenizer().chat_template):
            raise SkerryError(f"data.chat_template: {choice} has no chat template.")
        return Encoder(
            self.tokenizer,
            max_length=min(self.data.max_length, limit or self.data.max_length),
            template_text=text,
            pairs_are_chat=has_own if choice == "auto" else choice != "none",
            train_on_all=self.data.train_on == "all",
        )

    def template_to_export(self) -> str | None:
        """The template that training uses, if that is not the tokenizer's own."""
        is_used = "messages" in self._cache.shapes or self.encoder.pairs_are_chat
        return self.encoder.template_text if is_used else None

    def all_rows(self) -> Dataset:
        return Dataset(self._cache, self.encoder)

    def training_rows(self) -> Dataset:
        return Dataset(self._cache, self.encoder, self.split(len(self._cache))[0])

    def held_out_rows(self) -> Dataset | None:
        if self.inputs.pinned("eval"):
            return Dataset(self._read("eval"), self.encoder)
        part = self.split(len(self._cache))[1]
        return Dataset(self._cache, self.encoder, part) if part else None

    @functools.cached_property
    def _cache(self) -> RowCache:
        return self._read("data")

    def _read(self, role: str) -> RowCache:
        digests = [file.sha256 for file in self.inputs.pinned(role)]
        files = list(zip(self.inputs.files(role), digests, strict=True))
        return RowCache(
            files, self.data, lambda: TextCutter(self.tokenizer, self.encoder.max_length)
        )

    def notes(self) -> list[str]:
        return [f"The chat template does not support {it}." for it in sorted(self.encoder.notes)]

    def prepare(self, ranks: Ranks, memory: DeviceMemory) -> Prepared:
        """The data is read first, so that a bad row costs no download."""
        rows = self.training_rows()
        rows.require_targets()
        placed = loading.place(self.recipe, self.base, ranks, memory)
        objective = CausalLM(placed.model, memory.device, placed.dtype)
        limit = self.encoder.max_length
        objective.choose_fast_paths(placed.strategy, self.data.packing, limit)
        longest = limit if self.data.packing is True else rows.longest_length()
        row_bytes = _row_bytes(placed.model, longest, placed.dtype.itemsize, checkpointed=False)
        return Prepared(objective, placed, longest, row_bytes)

    def for_scoring(self, what: Trained | Path | None) -> tuple[Objective[Any], MicroBatch]:
        rows = self.held_out_rows()
        assert rows is not None
        rows.require_targets()
        if isinstance(what, Trained):
            model = language_export.trained_model(what, self.base)
        elif what:
            model = language_export.load_export(what, self.recipe, self.base)
        else:
            model = language_export.base_model(self.recipe, self.base)
        device = placement.local_device()
        dtype = compute_dtype(self.recipe, device)
        parallel.move_to_device(models.language_model(model.requires_grad_(False)), device, dtype)
        objective, limit = CausalLM(model, device, dtype), MicroBatch(tokens=_SCORED_TOKENS)
        objective.choose_fast_paths(parallel.Replicated(model, Ranks()), "auto", _SCORED_TOKENS)
        return objective, limit

    def export(self, trained: Trained, folder: Path, options: ExportOptions) -> list[str]:
        return language_export.export(self.base, trained, folder, options)

    def size(self) -> ModelSize:
        recipe, base = models.portable(self.recipe), self.base
        with torch.device("meta"):
            model = models.tune(models.from_config(recipe, base), recipe, base)
        inner, width = models.language_model(model), 4 if self.model.dtype == "float32" else 2
        trainable = sum(p.numel() for p in inner.parameters() if p.requires_grad)
        frozen = sum(p.numel() for p in inner.parameters() if not p.requires_grad)
        frozen_bytes = width * frozen
        if recipe.tuning.method == "qlora":
            blocks = (p for layer in models.layers(model) for p in layer.parameters())
            quantized = sum(p.numel() for p in blocks if p.ndim == 2 and not p.requires_grad)
            frozen_bytes -= int((width - quantization.BYTES_PER_VALUE) * quantized)
        config = base.config().get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or self.data.max_length
        tokens = min(self.data.max_length, limit)
        plain, least = (_row_bytes(model, tokens, width, it) for it in (False, True))
        checkpointed = least if inner.supports_gradient_checkpointing else None
        return ModelSize(trainable, frozen_bytes, plain, trainable + frozen, tokens, checkpointed)


def _row_bytes(model: Any, tokens: int, width: int, checkpointed: bool) -> int:
    """Korthikanti et al. (arXiv 2205.05198) count 17 values for each unit of a layer.

    Gates, float32 norms and adapters make that about 32. One chunk of logits is held twice.
    """
    words, hidden = models.language_model(model).get_input_embeddings().weight.shape
    layers = len(models.layers(model))
    kept = layers + 32 if checkpointed else 32 * layers
    return int(tokens * width * kept * hidden + min(tokens, CHUNK_TOKENS) * (width + 4) * words)
