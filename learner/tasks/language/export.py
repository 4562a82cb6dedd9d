"""Exports a language model for stock transformers or peft, and checks the export."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.artifacts import reload_check
from skerry.learner.artifacts.base import Base
from skerry.learner.artifacts.trained import ExportOptions, Trained, model_card
from skerry.learner.device import spill
from . import adapter, base_files, models, vocabulary

_PROBE_TEXT = "The quick brown fox: 12 + 30 = 42."


def base_model(recipe: Recipe, base: Base) -> Any:
    """Loads the base model on the CPU, in float32, backed by files."""
    if models.is_stored_quantized(base):
        cpu = torch.device("cpu")
        return models.load_4_bit(models.portable(recipe), base, torch.float32, cpu).dequantize()
    with spill.loaded_weights(writable=True):
        return models.load(models.portable(recipe), base, torch.float32)


def load_export(folder: Path, recipe: Recipe, base: Base) -> Any:
    """Loads an export with the stock loaders, as its user would."""
    if (folder / "adapter_config.json").exists():
        import peft

        return peft.PeftModel.from_pretrained(base_model(recipe, base), folder, torch_device="cpu")
    exported = Base(str(folder), None, base.trust_remote_code)
    with spill.loaded_weights(writable=False):
        return exported.model(models.model_class(exported.config()), dtype=torch.float32)


def model_of(what: Trained | Path | None, recipe: Recipe, base: Base) -> Any:
    """Loads the model with a run's weights, with an export's, or as it was before the run."""
    if isinstance(what, Trained):
        return trained_model(what, base)
    if what:
        return load_export(what, recipe, base)
    model = base_model(recipe, base)
    return models.tune(model, recipe, base) if base.adapter else model


def trained_model(trained: Trained, base: Base, untuned: Any = None) -> Any:
    """Puts the trained weights on `untuned`, or on the unquantized base in float32."""
    recipe = trained.run.recipe
    return trained.load_into(models.tune(untuned or base_model(recipe, base), recipe, base))


class LanguageExport:
    def __init__(self, base: Base, trained: Trained, options: ExportOptions) -> None:
        self._base, self._trained, self._options = base, trained, options
        self._recipe, self._tokenizer = trained.run.recipe, base.tokenizer()
        self._is_adapter = self._recipe.tuning.method != "full" and not options.merge
        self._probe = torch.tensor([self._tokenizer(_PROBE_TEXT)["input_ids"][:16]])

    def write(self, folder: Path) -> list[str]:
        """Returns what the checks found, in words."""
        model = trained_model(self._trained, self._base)
        expected = _logits(model, self._probe)
        if self._recipe.tuning.method != "full" and self._options.merge:
            model = _merged(model)
        self._write_weights(model, folder)
        base_files.write_tokenizer(self._base, self._trained.spec.chat_template, folder)
        card = model_card(self._trained, self._is_adapter)
        (folder / "README.md").write_text(card, encoding="utf-8")
        del model
        return list(self._check(folder, expected))

    def _write_weights(self, model: Any, folder: Path) -> None:
        base, dtype = self._base, getattr(torch, self._options.dtype)
        reload_check.convert(model, dtype, everything=not self._is_adapter)
        if not self._is_adapter:
            model.save_pretrained(folder, max_shard_size=self._options.max_shard_size)
            base_files.write_config(base, folder)
            return
        if known_as := self._recipe.value_of("model.known_as"):
            model.peft_config["default"].base_model_name_or_path = known_as
        model.save_pretrained(folder, save_embedding_layers=adapter.holds_embeddings(base))
        if base.overrides:
            base.config().save_pretrained(folder / "base")
            base_files.write_config(base, folder / "base")

    def _check(self, folder: Path, expected: Tensor) -> Iterator[str]:
        base, recipe, stops = self._base, self._recipe, self._base.vocabulary.stops
        found = _logits(load_export(folder, recipe, base), self._probe)
        yield reload_check.require_same(expected, found, self._options.dtype, "its logits")
        if stop := vocabulary.missed_stop(stops, Base(str(folder), None, base.trust_remote_code)):
            yield self._without_stop(
                f"Answers were trained to end with {stop}, which is not one of the stop ids."
            )
        elif stops:
            yield f"It stops at {' and '.join(stops)}."
        else:
            yield "The tokenizer has no EOS to stop at."
        if self._is_adapter and (rows := vocabulary.needed_rows(base)) != vocabulary.embedding_rows(
            base
        ):
            yield f"Before you load it, call resize_token_embeddings({rows}) on the base."
        if self._is_adapter and base.overrides:
            yield "peft does not apply model.config: load the base with the config in base/."
        if recipe.tuning.method == "qlora" and importlib.util.find_spec("bitsandbytes"):
            cpu = torch.device("cpu")
            quantized = models.load_4_bit(models.portable(recipe), base, torch.float32, cpu)
            found = _logits(trained_model(self._trained, base, quantized), self._probe)
            gap = reload_check.gap(expected, found)
            yield f"On the 4-bit base that it was trained on, they differ by {gap:.3%}."

    def _without_stop(self, problem: str) -> str:
        raise SkerryError(f"{problem} Nothing was written.")


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    logits: Tensor = models.language_model(model.eval())(input_ids=ids, use_cache=False).logits
    return logits


def _merged(model: Any) -> Any:
    """Merges the adapter into the unquantized base, in float32."""
    inner = models.language_model(model)
    for end in (inner.get_input_embeddings(), inner.get_output_embeddings()):
        # An adapter on one of two tied weights must not be added to both.
        if hasattr(end, "base_layer"):
            end.base_layer.weight = torch.nn.Parameter(spill.copy(end.base_layer.weight), False)
    model = model.merge_and_unload()
    inner = models.language_model(model)
    # A config that still said "tied" would put the embedding in place of the trained head.
    if inner.get_input_embeddings().weight is not inner.get_output_embeddings().weight:
        for config in (model.config, inner.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    return model
