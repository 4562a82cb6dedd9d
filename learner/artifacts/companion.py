"""Packs what stock libraries need beside the weights of a user's own model.

The first learner of a run sends this archive to the head, which has no other way to the model.
"""

import copy
import io
import logging
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from skerry.common import documents
from skerry.common.errors import MalformedError, first_line
from skerry.common.protocol.wire import MAX_COMPANION_BYTES
from skerry.learner.weights.fragments import plain_name
from . import own_save

log = logging.getLogger(__name__)

_MANIFEST, _BUFFERS = "companion.json", "buffers.safetensors"


@dataclass(frozen=True)
class Manifest:
    architecture: str
    """The class of the model, or of the one under the adapter."""
    base: str
    revision: str | None
    keys: dict[str, str]
    """For each tensor of the saved file, the name of its parameter or buffer."""
    is_adapter: bool
    format: int = 1
    places: own_save.Places = field(default_factory=dict)
    """Set if the archive is the trainer's own save, of a model of another library."""


def saved_keys(model: Any) -> dict[str, str]:
    """Maps the keys of the saved file to tensors' names.

    It reads no values, so needs no other rank.
    """
    tensors = dict(model.named_parameters())
    for prefix, module in model.named_modules():
        own = module.named_buffers(prefix, recurse=False)
        skipped = module._non_persistent_buffers_set
        tensors |= {name: buffer for name, buffer in own if name.rpartition(".")[2] not in skipped}
    blanks = {
        plain_name(name): torch.empty(tensor.shape, device="meta")
        for name, tensor in tensors.items()
    }
    names = {id(blank): name for name, blank in blanks.items()}
    if _is_adapter(model):
        import peft

        blanks = peft.get_peft_model_state_dict(
            model, blanks, model.active_adapter, save_embedding_layers=False
        )
    return {key: names[id(blank)] for key, blank in blanks.items()}


def _is_adapter(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def saves_itself(model: Any) -> bool:
    """Whether the model is of another library, which has a format of its own."""
    is_known = isinstance(model, transformers.PreTrainedModel) or _is_adapter(model)
    return hasattr(model, "save_pretrained") and not is_known


def pack(model: Any, trainer: Any) -> bytes:
    """Returns the archive, which is empty for a plain module. `trainer` may be None."""
    is_saved_by_trainer = trainer is not None and saves_itself(model)
    if not (is_saved_by_trainer or hasattr(getattr(model, "config", None), "save_pretrained")):
        return b""
    archive = io.BytesIO()
    try:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if is_saved_by_trainer:
                _write_own_save(trainer, folder)
            else:
                _write(model, trainer and trainer.processing_class, folder)
            with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as target:
                for path in sorted(folder.rglob("*")):
                    target.write(path, path.relative_to(folder))
        if archive.tell() > MAX_COMPANION_BYTES:
            raise ValueError("its config, tokenizer and buffers are too large")
    except Exception as error:  # A user's model may fail in any way, and can still train.
        log.warning("The export will hold only tensors: %s", first_line(error))
        return b""
    return archive.getvalue()


def _write_own_save(trainer: Any, folder: Path) -> None:
    places = own_save.save(trainer, folder)
    manifest = Manifest(type(trainer.model).__name__, "", None, {}, False, places=places)
    safetensors.torch.save_file({}, folder / _BUFFERS)
    (folder / _MANIFEST).write_bytes(documents.dump(manifest))


def _write(model: Any, tokenizer: Any, folder: Path) -> None:
    is_adapter, keys = _is_adapter(model), saved_keys(model)
    inner = model.get_base_model() if is_adapter else model
    kind = next(base for base in type(inner).__mro__ if not base.__name__.startswith("FSDP"))
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    config = copy.deepcopy(inner.config)
    config.architectures = [kind.__name__]
    config.save_pretrained(folder)
    if getattr(inner, "generation_config", None):
        inner.generation_config.to_json_file(folder / "generation_config.json")
    if is_adapter:
        own = copy.deepcopy(model.peft_config[model.active_adapter])
        own.inference_mode = True
        mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        own.save_pretrained(folder, auto_mapping_dict=None if own.task_type else mapping)
    wanted = set(keys.values())
    buffers = {plain_name(name): buffer for name, buffer in model.named_buffers()}
    kept = {name: buffer.cpu().clone() for name, buffer in buffers.items() if name in wanted}
    safetensors.torch.save_file(kept, folder / _BUFFERS)
    revision = getattr(inner.config, "_commit_hash", None)
    manifest = Manifest(kind.__name__, inner.config.name_or_path, revision, keys, is_adapter)
    (folder / _MANIFEST).write_bytes(documents.dump(manifest))


def unpack(archive: bytes, folder: Path) -> tuple[Manifest, dict[str, torch.Tensor]]:
    """Writes the config and the tokenizer. Returns the manifest, and the buffers."""
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as source:
            source.extractall(folder, set(source.namelist()) - {_MANIFEST, _BUFFERS})
            manifest = documents.parse(Manifest, source.read(_MANIFEST), "companion.zip")
            return manifest, safetensors.torch.load(source.read(_BUFFERS))
    except (zipfile.BadZipFile, KeyError) as error:
        raise MalformedError(f"The run's companion.zip is damaged: {error}") from None
