"""Exports a language model for stock transformers or peft, and checks the export."""

import importlib.util
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skerry.common.config.recipe import Recipe
from skerry.learner.artifacts import reload_check
from skerry.learner.artifacts.base import Base
from skerry.learner.artifacts.trained import ExportOptions, Trained, model_card
from skerry.learner.device import spill
from . import adapter, models, vocabulary

_PROBE_TEXT = "The quick brown fox: 12 + 30 = 42."
_SIDE_FILES = "*processor_config.json", "chat_template.json", "spk_dict.pt"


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
    """With a run's weights, with an export's, or as it was before the run."""
    if isinstance(what, Trained):
        return trained_model(what, base)
    if what:
        return load_export(what, recipe, base)
    return (
        models.tune(base_model(recipe, base), recipe, base)
        if base.adapter
        else base_model(recipe, base)
    )


def trained_model(trained: Trained, base: Base, untuned: Any = None) -> Any:
    """Puts the trained weights on `untuned`, or on the unquantized base in float32."""
    recipe = trained.run.recipe
    return trained.load_into(models.tune(untuned or base_model(recipe, base), recipe, base))


def export(base: Base, trained: Trained, folder: Path, options: ExportOptions) -> list[str]:
    recipe, dtype = trained.run.recipe, getattr(torch, options.dtype)
    is_adapter = recipe.tuning.method != "full" and not options.merge
    model, tokenizer = trained_model(trained, base), base.tokenizer()
    ids = torch.tensor([tokenizer(_PROBE_TEXT)["input_ids"][:16]])
    expected = _logits(model, ids)
    if recipe.tuning.method != "full" and options.merge:
        model = _merged(model)
    reload_check.convert(model, dtype, everything=not is_adapter)
    if is_adapter:
        assert recipe.model is not None
        if recipe.model.known_as:
            model.peft_config["default"].base_model_name_or_path = recipe.model.known_as
        model.save_pretrained(folder, save_embedding_layers=adapter.holds_embeddings(base))
        if base.overrides:
            base.config().save_pretrained(folder / "base")
    else:
        model.save_pretrained(folder, max_shard_size=options.max_shard_size)
    tokenizer.chat_template = trained.spec.chat_template or tokenizer.chat_template
    vocabulary.write_stops(base, tokenizer, folder)
    if model.config.get_text_config() is not model.config:
        for file in (it for pattern in _SIDE_FILES for it in base.folder(False).glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    (folder / "README.md").write_text(model_card(trained, is_adapter), encoding="utf-8")
    del model

    found = _logits(load_export(folder, recipe, base), ids)
    findings = [reload_check.require_same(expected, found, options.dtype, "its logits")]
    exported = Base(str(folder), None, base.trust_remote_code)
    findings.append(vocabulary.check_stops(base.vocabulary.stops, exported, base.is_lenient))
    if is_adapter and base.overrides:
        findings.append("peft does not apply model.config: load the base with the config in base/.")
    if recipe.tuning.method == "qlora" and importlib.util.find_spec("bitsandbytes"):
        quantized = models.load_4_bit(
            models.portable(recipe), base, torch.float32, torch.device("cpu")
        )
        gap = reload_check.gap(expected, _logits(trained_model(trained, base, quantized), ids))
        findings.append(f"On the 4-bit base that it was trained on, they differ by {gap:.3%}.")
    return findings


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
