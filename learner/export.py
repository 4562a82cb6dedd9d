"""Writing a run's result as a folder that stock transformers or peft loads, and checking it."""

import importlib.util
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..common import documents
from ..common.errors import SkerryError
from . import destinations, models, spill
from .card import model_card
from .inputs import Inputs
from .trained import Trained, load_export, portable

_PROBE_TEXT = "The quick brown fox: 12 + 30 = 42."
# The most that a reloaded model's logits may differ, as a share of their spread.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2, torch.float16: 0.2}
_SIDE_FILES = "*processor_config.json", "chat_template.json", "spk_dict.pt"


@dataclass(frozen=True)
class Format:
    merge: bool = False
    dtype: str = "float32"
    max_shard_size: str = "2GB"
    trust_remote_code: bool = False


def export(trained: Trained, out: str, form: Format) -> list[str]:
    """Returns what the checks found, in words."""
    dtype = getattr(torch, form.dtype)
    with destinations.staged(out) as folder:
        findings = []
        if trained.run.recipe.task == "custom":
            tensors = {name: spill.copy(it, dtype) for name, it in trained.tensors.items()}
            safetensors.torch.save_file(tensors, folder / "model.safetensors")
        else:
            findings = _export_model(trained, folder, form, dtype)
        (folder / destinations.RUN_FILE).write_bytes(documents.dump(trained.run, indent=2))
    return findings


def _export_model(trained: Trained, folder: Path, form: Format, dtype: torch.dtype) -> list[str]:
    recipe, inputs = trained.run.recipe, trained.inputs(form.trust_remote_code)
    is_adapter = recipe.tuning.method != "full" and not form.merge
    model = trained.model(inputs.base)
    expected = _logits(model, inputs)
    if recipe.tuning.method != "full" and form.merge:
        model = _merged(model)
    _convert(model, dtype, everything=not is_adapter)
    if is_adapter:
        model.save_pretrained(folder, save_embedding_layers=False)
    else:
        model.save_pretrained(folder, max_shard_size=form.max_shard_size)
    _write_companions(trained, inputs, folder, is_adapter, model.config)
    del model

    gap = _gap(expected, _logits(load_export(folder, recipe, inputs.base), inputs))
    if not gap <= _TOLERANCE[dtype]:
        raise SkerryError(
            f"The export does not reload as it was trained: its logits are off by {gap:.1%}. "
            + ("Try --dtype float32." if dtype != torch.float32 else "Nothing was written.")
        )
    findings = [f"Reloaded with the stock library in {form.dtype}, its logits differ by {gap:.3%}."]
    if recipe.tuning.method == "qlora" and importlib.util.find_spec("bitsandbytes"):
        quantized = models.load_4_bit(
            portable(recipe), inputs.base, torch.float32, torch.device("cpu")
        )
        gap = _gap(expected, _logits(trained.model(inputs.base, quantized), inputs))
        findings.append(f"On the 4-bit base that it was trained on, they differ by {gap:.3%}.")
    return findings


@torch.no_grad()
def _logits(model: Any, inputs: Inputs) -> Tensor:
    ids = torch.tensor([inputs.tokenizer(_PROBE_TEXT)["input_ids"][:16]])
    logits: Tensor = models.language_model(model.eval())(input_ids=ids, use_cache=False).logits
    return logits


def _gap(expected: Tensor, found: Tensor) -> float:
    return ((found - expected).square().mean().sqrt() / expected.std()).item()


def _merged(model: Any) -> Any:
    """In float32, into the unquantized base."""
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


def _convert(model: Any, dtype: torch.dtype, everything: bool) -> None:
    for parameter in model.parameters():
        if parameter.dtype == torch.float32 != dtype and (everything or parameter.requires_grad):
            parameter.data = spill.copy(parameter, dtype)


def _write_companions(
    trained: Trained, inputs: Inputs, folder: Path, is_adapter: bool, config: Any
) -> None:
    tokenizer = inputs.tokenizer
    tokenizer.chat_template = trained.spec.chat_template or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    if config.get_text_config() is not config:
        source = inputs.base.folder(weights=False)
        for file in (it for pattern in _SIDE_FILES for it in source.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    (folder / "README.md").write_text(model_card(trained, is_adapter), encoding="utf-8")
