"""The causal language-model task."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch

from skerry.common.config.run import Vocabulary
from skerry.common.errors import SkerryError
from skerry.learner.artifacts import quantization
from skerry.learner.artifacts.base import Base, prefetch
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data import chat_template
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.row_cache import RowCache, TextCutter
from skerry.learner.data.tokenized import Encoder
from skerry.learner.device import parallel, placement
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.precision import compute_dtype
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize
from skerry.learner.tasks.interface import MicroBatch, Objective, Prepared, TaskInterface
from . import checkpoint, loading, models, survey, vocabulary
from . import export as language_export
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
    def _stock(self) -> Base:
        found = Base.find(self._model_name, self._revision, self.inputs.trust_remote_code)
        if self.inputs.run.is_lenient:
            return dataclasses.replace(found, is_lenient=True)
        checkpoint.require_trainable(self.recipe, found)
        return found

    @functools.cached_property
    def base(self) -> Base:
        chosen = self.inputs.vocabulary or vocabulary.choose(
            self._stock, self._template, self._is_chat, self.model.add_tokens
        )
        return dataclasses.replace(self._stock, vocabulary=chosen)

    @property
    def revision(self) -> str | None:
        return self._stock.revision

    @property
    def vocabulary(self) -> Vocabulary:
        return self.base.vocabulary

    def prefetch(self) -> Path:
        folder = prefetch(self._model_name, self._revision, self.model.init == "pretrained")
        self.training_rows().require_targets()
        return folder

    @functools.cached_property
    def _stock_tokenizer(self) -> Any:
        return self._stock.stock_tokenizer()

    @functools.cached_property
    def tokenizer(self) -> Any:
        is_stock = not (self.vocabulary.markers or self.vocabulary.words)
        return self._stock_tokenizer if is_stock else self.base.tokenizer()

    @functools.cached_property
    def max_length(self) -> int:
        limit = getattr(self._stock.config().get_text_config(), "max_position_embeddings", None)
        return min(self.data.max_length, limit or self.data.max_length)

    @functools.cached_property
    def _template(self) -> str | None:
        """None for the tokenizer's own."""
        choice, tokenizer = self.data.chat_template, self._stock_tokenizer
        if files := self.inputs.files("template"):
            return files[0].read_text(encoding="utf-8-sig")
        if choice in chat_template.BUILT_IN:
            return chat_template.built_in(choice, tokenizer)
        if choice in ("auto", "none"):
            return None if tokenizer.chat_template else chat_template.built_in("plain", tokenizer)
        if not (text := Base.find(choice, None, False).tokenizer().chat_template):
            raise SkerryError(f"data.chat_template: {choice} has no chat template.")
        return str(text)

    @property
    def _pairs_are_chat(self) -> bool:
        choice = self.data.chat_template
        return bool(self._stock_tokenizer.chat_template) if choice == "auto" else choice != "none"

    @property
    def _is_chat(self) -> bool:
        """Text and tokens are taken to be formatted by a template that the recipe names."""
        shapes, is_named = (
            self._cache.summary.shapes,
            self.data.chat_template not in ("auto", "none"),
        )
        return "messages" in shapes or ("prompt" in shapes and self._pairs_are_chat) or (is_named)

    @functools.cached_property
    def encoder(self) -> Encoder:
        is_adapter = self.recipe.tuning.method != "full"
        return Encoder(
            self.tokenizer,
            self.max_length,
            template_text=self._template,
            pairs_are_chat=self._pairs_are_chat,
            train_on_all=self.data.train_on == "all",
            embedding_rows=vocabulary.needed_rows(self.base),
            is_lenient=self.base.is_lenient,
            closing=vocabulary.closing(self.base, self.tokenizer) if is_adapter else {},
        )

    def template_to_export(self) -> str | None:
        """The template that training uses, if that is not the tokenizer's own."""
        return self._template if self._is_chat or self._pairs_are_chat else None

    def all_rows(self) -> Dataset:
        return Dataset(self._cache, self.encoder)

    def training_rows(self) -> Dataset:
        return Dataset(self._cache, self.encoder, self.split(len(self._cache))[0])

    def held_out_rows(self) -> Dataset | None:
        if self.inputs.pinned("eval"):
            return Dataset(self._held_out_cache, self.encoder)
        part = self.split(len(self._cache))[1]
        return Dataset(self._cache, self.encoder, part) if part else None

    @functools.cached_property
    def _cache(self) -> RowCache:
        return self._read("data", self.data.split)

    @functools.cached_property
    def _held_out_cache(self) -> RowCache:
        run, cache = self.inputs.run, self._read("eval", self.data.eval_split)
        is_same = run.content("eval") == run.content("data")
        if is_same and not (self.data.eval_path or cache.summary.has_split):
            raise SkerryError(f"data.eval_split: {self.data.path} has no other split.")
        return cache

    def _read(self, role: str, split: str | None) -> RowCache:
        files = list(zip(self.inputs.files(role), self.inputs.run.content(role), strict=True))
        is_lenient = self.inputs.run.is_lenient

        def cutter() -> TextCutter:
            return TextCutter(self._stock_tokenizer, self.max_length, is_lenient)

        return RowCache(files, self.data, cutter, split, is_lenient)

    def notes(self) -> list[str]:
        return self._first_notes + survey.of_tokens(self.base, self.encoder)

    @functools.cached_property
    def _first_notes(self) -> list[str]:
        found = survey.of_data(self.training_rows(), self.held_out_rows())
        if self.max_length < self.data.max_length:
            found.append(
                f"data.max_length is lowered from {self.data.max_length:,} to "
                f"{self.max_length:,}, the model's max_position_embeddings."
            )
        if self.template_to_export() and self.data.chat_template == "auto":
            found.append("The model has no chat template, so `plain` is used, and exported.")
        if models.is_stored_quantized(self._stock) and self.recipe.tuning.method == "lora":
            found.append("The model is quantized already, so this is QLoRA.")
        return super().notes() + found

    def survey(self, examples: int) -> dict[str, Any]:
        """Refuses what a run would, and tokenizes every row."""
        rows = self.all_rows()
        self.size()
        is_whole = self.model.init == "random" or checkpoint.require_whole(self.recipe, self._stock)
        report, held_out = survey.count(rows, examples), self.held_out_rows()
        if held_out and held_out.cache is not self._cache:
            report["held_out_dropped"] = survey.count(held_out, 0)["dropped"]
        summary = self._cache.summary
        report["columns"] = {"used": summary.used, "left": summary.left}
        notes = self.notes() + [
            "The weights are not on this machine, so they were not checked."
        ] * (not is_whole)
        return super().survey(examples) | report | {"notes": notes}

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
        chosen, template = trained.spec.vocabulary, trained.spec.chat_template
        chosen = chosen or vocabulary.choose(self._stock, template, template is not None, ())
        base = dataclasses.replace(self._stock, vocabulary=chosen)
        return language_export.export(base, trained, folder, options)

    def size(self) -> ModelSize:
        recipe, base = models.portable(self.recipe), self._stock
        with torch.device("meta"):
            model = models.tune(models.from_config(recipe, base), recipe, base)
        inner, width = models.language_model(model), 4 if self.model.dtype == "float32" else 2
        trainable = sum(p.numel() for p in inner.parameters() if p.requires_grad)
        frozen = sum(p.numel() for p in inner.parameters() if not p.requires_grad)
        frozen_bytes = width * frozen
        if recipe.tuning.method == "qlora" or models.is_stored_quantized(base):
            blocks = (p for layer in models.layers(model) for p in layer.parameters())
            quantized = sum(p.numel() for p in blocks if p.ndim == 2 and not p.requires_grad)
            frozen_bytes -= int((width - quantization.BYTES_PER_VALUE) * quantized)
        tokens = self.max_length
        plain, least = (_row_bytes(model, tokens, width, it) for it in (False, True))
        checkpointed = least if inner.supports_gradient_checkpointing else None
        return ModelSize(trainable, frozen_bytes, plain, trainable + frozen, tokens, checkpointed)


def _row_bytes(model: Any, tokens: int, width: int, checkpointed: bool) -> int:
    """Korthikanti et al. (arXiv 2205.05198) count 17 values for each unit of a layer.

    Gates, float32 norms and adapters make that about 32. One chunk of logits is held twice.
    """
    embedding = models.language_model(model).get_input_embeddings()
    words, hidden = getattr(embedding, "original_module", embedding).weight.shape
    layers = len(models.layers(model))
    kept = layers + 32 if checkpointed else 32 * layers
    return int(tokens * width * kept * hidden + min(tokens, CHUNK_TOKENS) * (width + 4) * words)
