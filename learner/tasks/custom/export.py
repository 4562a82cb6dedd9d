"""Exports a user's own model: as tensors, or as a folder that transformers or peft loads."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import transformers
from torch import Tensor

from skerry.common.errors import SkerryError
from skerry.learner.artifacts import companion, own_save, reload_check
from skerry.learner.artifacts.base import Base
from skerry.learner.artifacts.companion import Manifest
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.device import spill

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def export(trained: Trained, folder: Path, options: ExportOptions) -> list[str]:
    dtype = getattr(torch, options.dtype)
    tensors = {name: spill.copy(tensor, dtype) for name, tensor in trained.tensors.items()}
    if not trained.companion:
        _save(tensors, folder / "model.safetensors")
        return []
    manifest, buffers = companion.unpack(trained.companion, folder)
    if manifest.places:
        own_save.fill(folder, manifest.places, tensors)
        return [f"It is a {manifest.architecture}, as the script's trainer saves one."]
    base = _base_name(trained, manifest)
    if manifest.is_adapter:
        if not (trained.run.recipe.kind.runs_script or options.merge):
            _save(tensors, folder / "model.safetensors")  # As a loop's own code reads it.
        return _adapter(tensors | buffers, manifest, base, folder, options)
    tensors |= buffers
    if lacking := manifest.keys.keys() - tensors.keys():
        try:
            stock = _load(manifest, base, folder, options).state_dict()
        except SkerryError as error:
            _save(tensors, folder / "model.safetensors")
            return [f"WARNING: it lacks {len(lacking)} frozen weights of the base model. {error}"]
        tensors |= {name: spill.copy(stock[name], dtype) for name in lacking}
    config = json.loads((folder / "config.json").read_text()) | {"dtype": options.dtype}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if trained.run.recipe.kind.runs_script:
        huggingface_hub.save_torch_state_dict(
            tensors, folder, max_shard_size=options.max_shard_size
        )
    else:
        _save(tensors, folder / "model.safetensors")
    try:
        _load(manifest, str(folder), folder, options)
    except SkerryError as error:
        return [f"WARNING: transformers does not load it by itself. {error}"]
    return [f"Reloaded as {manifest.architecture}, with every weight."]


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def _base_name(trained: Trained, manifest: Manifest) -> str:
    """The first learner's name for the base model, or the head's copy of that folder."""
    own = Path(manifest.base)
    for file in trained.run.files:
        copy = Path(file.path).parent
        is_given = file.role == "model" and own.is_absolute()
        is_beside = file.role == "script" and own.name and copy.match(str(own))
        if Path(file.name).name == "config.json" and (is_given or is_beside):
            return str(copy)
    script = Path(trained.run.recipe.script or ".").parent
    return str(script / own) if own.name and (script / own).is_dir() else manifest.base


def _load(manifest: Manifest, name: str, configured: Path, options: ExportOptions) -> Any:
    """The weights of `name`, under the config in `configured`."""
    if not name:
        raise SkerryError("The model was not loaded from a folder or from the Hub.")
    trust = options.trust_remote_code
    config = Base(str(configured), None, trust).config()
    automatic = next((name for name in getattr(config, "auto_map", ()) if "Model" in name), "")
    kind = getattr(transformers, manifest.architecture, None) or getattr(
        transformers, automatic, None
    )
    if kind is None:
        raise SkerryError(f"transformers has no class {manifest.architecture}.")
    # A head that the base lacks is random here, and is replaced by the trained one.
    is_base = name != str(configured)
    source = Base.find(name, manifest.revision if is_base else None, trust)
    with spill.loaded_weights(writable=True):
        if is_base:
            return source.load(
                kind, config=config, dtype=torch.float32, ignore_mismatched_sizes=True
            )
        return source.model(kind, dtype="auto")


def _adapter(
    tensors: dict[str, Tensor], manifest: Manifest, base: str, folder: Path, options: ExportOptions
) -> list[str]:
    import peft

    saved = {key: tensors[name] for key, name in manifest.keys.items() if name in tensors}
    _save(saved, folder / _ADAPTER_WEIGHTS)
    config = json.loads((folder / _ADAPTER_CONFIG).read_text())
    config |= {"base_model_name_or_path": base, "revision": manifest.revision}
    (folder / _ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    stored = json.loads((folder / "config.json").read_text())
    stored.pop("quantization_config", None)
    # transformers takes a folder with a config for a whole model.
    (folder / "base").mkdir()
    (folder / "base/config.json").write_text(json.dumps(stored, indent=2))
    (folder / "config.json").unlink()
    if not options.merge:
        return [f"It is an adapter of {manifest.architecture}, whose config is in base/."]
    model = _load(manifest, base, folder / "base", options)
    model = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload()
    reload_check.convert(model, getattr(torch, options.dtype), everything=True)
    shutil.rmtree(folder / "base")
    for name in (_ADAPTER_CONFIG, _ADAPTER_WEIGHTS):
        (folder / name).unlink()
    model.save_pretrained(folder, max_shard_size=options.max_shard_size)
    return [f"Merged into {manifest.architecture}."]


def exported_weights(folder: Path, trainer: Any) -> dict[str, Tensor]:
    """An export's tensors, under the names of the parameters of the trainer's model."""
    if companion.saves_itself(trainer.model):
        with tempfile.TemporaryDirectory() as scratch:
            places = own_save.save(trainer, Path(scratch))
    else:
        files = list(folder.glob(_ADAPTER_WEIGHTS)) or folder.glob("model*.safetensors")
        places = dict.fromkeys((file.name for file in files), companion.saved_keys(trainer.model))
    return {
        names[key]: tensor
        for file, names in places.items()
        if (folder / file).exists()
        for key, tensor in safetensors.torch.load_file(folder / file).items()
        if key in names
    }
