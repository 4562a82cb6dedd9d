"""The language model that a recipe names: its files, its tokenizer, its limits and its size."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from skerry.common.config.run import Vocabulary
from skerry.common.errors import SkerryError
from skerry.learner.artifacts import quantization
from skerry.learner.artifacts.base import Base, prefetch
from skerry.learner.client.inputs import RunInputs
from skerry.learner.device.sizing import ModelSize
from . import checkpoint, models, vocabulary
from .adapter import Earlier
from .head_loss import CHUNK_TOKENS


class LanguageModel:
    """Nothing here depends on the data, and nothing loads weights."""

    def __init__(self, inputs: RunInputs) -> None:
        recipe = inputs.run.recipe
        assert recipe.model is not None and recipe.data is not None
        self._inputs, self._recipe, self._section = inputs, recipe, recipe.model
        self._revision = inputs.revision or recipe.model.revision
        self._wanted_length = recipe.data.max_length

    @functools.cached_property
    def _name(self) -> str:
        return str(self._inputs.folder("model") or self._section.name)

    @functools.cached_property
    def earlier(self) -> Earlier | None:
        """The adapter that the run goes on from."""
        return Earlier(folder) if (folder := self._inputs.folder("adapter")) else None

    @functools.cached_property
    def stock(self) -> Base:
        """The base model, without the run's new tokens."""
        return self._for_run(Base.find(self._name, self._revision, self._inputs.trust_remote_code))

    def _for_run(self, base: Base) -> Base:
        """Adds the recipe's config and adapter, and refuses a model that cannot be trained."""
        special = dict(self._section.special_tokens.items())
        base = dataclasses.replace(base, overrides=self._section.config, special_tokens=special)
        if earlier := self.earlier:
            earlier.require_base(self._recipe, base)
            overrides = earlier.overrides | base.overrides
            base = dataclasses.replace(base, overrides=overrides, adapter=earlier.folder)
        checkpoint.require_trainable(self._recipe, base)
        return base

    @functools.cached_property
    def stock_tokenizer(self) -> Any:
        return self.stock.stock_tokenizer()

    @functools.cached_property
    def may_take_pictures(self) -> bool:
        """True also of a model that does not load, which is reported after any bad row."""
        with contextlib.suppress(SkerryError):
            return models.takes_pictures(self.stock.config())
        return True

    @functools.cached_property
    def processor(self) -> Any:
        return self.stock.processor()

    @functools.cached_property
    def positions(self) -> int | None:
        """The most tokens that the model takes, if it has a limit."""
        return getattr(self.stock.config().get_text_config(), "max_position_embeddings", None)

    @property
    def max_length(self) -> int:
        return min(self._wanted_length, self.positions or self._wanted_length)

    def choose_vocabulary(self, template: str | None, is_chat: bool) -> Vocabulary:
        """The tokens that a run with this template adds and stops at. None is the model's own."""
        chosen = vocabulary.choose(self.stock, template, is_chat, self._section.add_tokens)
        if self.earlier is None:
            return chosen
        self.earlier.require_repeatable()
        return self.earlier.vocabulary(self.stock, chosen)

    def with_vocabulary(self, chosen: Vocabulary) -> Base:
        return dataclasses.replace(self.stock, vocabulary=chosen)

    def prefetch(self) -> Path:
        return prefetch(self._name, self._revision, weights=self._section.init == "pretrained")

    def check_weights(self) -> bool:
        """Refuses a checkpoint that lacks weights. False if its files are not on this machine."""
        return self._section.init == "random" or checkpoint.require_whole(self._recipe, self.stock)

    def notes(self) -> Iterator[str]:
        if self.earlier:
            yield from self.earlier.notes(self._recipe.tuning)
        if self.max_length < self._wanted_length:
            yield (
                f"data.max_length is lowered from {self._wanted_length:,} to "
                f"{self.max_length:,}, the model's max_position_embeddings."
            )
        if models.is_stored_quantized(self.stock) and self._recipe.tuning.method == "lora":
            yield "The model is quantized already, so this is QLoRA."
        if models.is_dequantized(self.stock):
            yield (
                f"The model is stored in {quantization.stored_method(self.stock.config())}, "
                "which cannot be trained. It is dequantized as it loads, and takes more memory "
                "than its files do."
            )

    def size(self) -> ModelSize:
        recipe, base = models.portable(self._recipe), self.stock
        if self.earlier:
            self.earlier.require_repeatable()
            base = self.with_vocabulary(self.earlier.vocabulary(base, Vocabulary()))
        with torch.device("meta"):
            model = models.tune(models.from_config(recipe, base), recipe, base)
        inner = models.language_model(model)
        width = 4 if self._section.dtype == "float32" else 2
        trainable = sum(p.numel() for p in inner.parameters() if p.requires_grad)
        frozen = sum(p.numel() for p in inner.parameters() if not p.requires_grad)
        frozen_bytes = width * frozen
        if recipe.tuning.method == "qlora" or models.is_stored_quantized(base):
            in_blocks = (p for layer in models.layers(model) for p in layer.parameters())
            quantized = sum(p.numel() for p in in_blocks if p.ndim == 2 and not p.requires_grad)
            frozen_bytes -= int((width - quantization.BYTES_PER_VALUE) * quantized)
        least = row_bytes(model, self.max_length, width, checkpointed=True)
        return ModelSize(
            trainable=trainable,
            frozen_bytes=frozen_bytes,
            row_bytes=row_bytes(model, self.max_length, width, checkpointed=False),
            parameters=trainable + frozen,
            tokens_per_row=self.max_length,
            checkpointed_row_bytes=least if inner.supports_gradient_checkpointing else None,
        )


def row_bytes(model: Any, tokens: int, width: int, checkpointed: bool) -> int:
    """Estimates one row's activations, at `width` bytes a value.

    Korthikanti et al. (arXiv 2205.05198) count 17 values for each unit of a layer. Gates, float32
    norms and adapters make that about 32, and DoRA twice as many. One chunk of logits is held
    twice.
    """
    embedding = models.language_model(model).get_input_embeddings()
    words, hidden = getattr(embedding, "original_module", embedding).weight.shape
    layers = len(models.layers(model))
    has_dora = any(config.use_dora for config in getattr(model, "peft_config", {}).values())
    per_layer = 64 if has_dora else 32
    kept = layers + per_layer if checkpointed else per_layer * layers
    return int(tokens * width * kept * hidden + min(tokens, CHUNK_TOKENS) * (width + 4) * words)
