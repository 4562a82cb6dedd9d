"""Exports a denoiser for stock diffusers, checks the export, and draws samples."""

import inspect
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skerry.common.errors import SkerryError
from skerry.learner.artifacts import reload_check
from skerry.learner.artifacts.trained import ExportOptions, Trained, model_card
from skerry.learner.data import images
from skerry.learner.data.images import Buckets, Size
from skerry.learner.device import placement
from skerry.learner.device.precision import compute_dtype
from .latents import Encoded
from .objective import predict
from .pipelines import Pipeline, PipelineBase
from .tracing import Tracer

_SAMPLES_PER_PROMPT = 4
_FRAMES_SHOWN = 8


def reload(pipeline: Pipeline, folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """Loads an export with the stock loaders, as its user would."""
    if (folder / PipelineBase.MARKER).exists():
        return pipeline.load(dtype, folder)
    loaded = pipeline.load(dtype)
    loaded.load_lora_weights(str(folder), weight_name="pytorch_lora_weights.safetensors")
    return loaded


def export(pipeline: Pipeline, trained: Trained, folder: Path, options: ExportOptions) -> list[str]:
    recipe, name, dtype = trained.run.recipe, pipeline.denoiser_name, getattr(torch, options.dtype)
    assert recipe.data is not None
    buckets, is_lora = pipeline.buckets(recipe.data), recipe.tuning.method != "full"
    probe = _probe(pipeline, buckets)
    model = trained.load_into(pipeline.tune(pipeline.denoiser(recipe, torch.float32), recipe))
    expected = _output(model, probe)
    if is_lora and not options.merge:
        _write_adapter(pipeline, model, folder, dtype)
    else:
        if is_lora:
            model.fuse_lora()
            model.unload_lora()
        reload_check.convert(model, dtype, everything=True)
        model.save_pretrained(folder / name, max_shard_size=options.max_shard_size)
        _copy_other_parts(pipeline, folder)
    del model
    card = model_card(trained, is_adapter=is_lora and not options.merge)
    (folder / "README.md").write_text(card, encoding="utf-8")

    found = _output(getattr(reload(pipeline, folder), name), probe)
    findings = [reload_check.require_same(expected, found, options.dtype, "the denoiser's outputs")]
    if options.samples:
        device = placement.local_device()
        loaded = reload(pipeline, folder, compute_dtype(recipe, device)).to(device)
        images.grid([_draw(loaded, prompt, buckets) for prompt in options.samples]).save(
            folder / "samples.png"
        )
        findings.append("samples.png has a row for each prompt.")
    return findings


def _probe(pipeline: Pipeline, buckets: Buckets) -> Encoded:
    """An input on which to compare outputs. It is small, since the export runs on the head."""
    side = min(buckets.size_for(1, 1).width, 2 * buckets.granule)
    size = Size(side, side, buckets.frames and 1)
    tracer = Tracer(pipeline, torch.device("cpu"), torch.float32)
    pixels = torch.zeros((3, 1, side, side) if size.frames else (3, side, side))
    sample = torch.randn(
        tracer.encode(pixels, size).shape, generator=torch.Generator().manual_seed(0)
    )
    return Encoded(sample, tracer.condition("a red square", size), size, 1)


@torch.no_grad()
def _output(denoiser: Any, probe: Encoded) -> Tensor:
    return predict(denoiser.eval(), [probe], probe.sample, torch.tensor([500.0]))


def _write_adapter(pipeline: Pipeline, model: Any, folder: Path, dtype: torch.dtype) -> None:
    """Saves the adapter with its config in the header.

    Loaders would else take the rank for alpha.
    """
    import peft

    name, config = pipeline.denoiser_name, model.peft_config["default"]
    if (
        f"{name}_lora_adapter_metadata"
        not in inspect.signature(pipeline.kind.save_lora_weights).parameters
    ):
        raise SkerryError(f"{pipeline.kind.__name__} cannot save a LoRA's alpha. Use --merge.")
    tensors = {
        key: tensor.to(dtype) for key, tensor in peft.get_peft_model_state_dict(model).items()
    }
    parts = {f"{name}_lora_layers": tensors, f"{name}_lora_adapter_metadata": config.to_dict()}
    pipeline.kind.save_lora_weights(folder, **parts)


def _copy_other_parts(pipeline: Pipeline, folder: Path) -> None:
    source = pipeline.base.folder(weights=True)
    shutil.copyfile(source / PipelineBase.MARKER, folder / PipelineBase.MARKER)
    for name in pipeline.parts.keys() - {pipeline.denoiser_name}:
        if (source / name).is_dir():
            shutil.copytree(source / name, folder / name, copy_function=shutil.copyfile)


def _draw(loaded: Any, prompt: str, buckets: Buckets) -> list[Any]:
    """Several pictures, or frames of one clip, with the pipeline's own settings."""
    size = buckets.size_for(1, 1)
    options: dict[str, Any] = {"height": size.height, "width": size.width, "output_type": "pil"}

    def run(seed: int) -> Any:
        return loaded(prompt=prompt, generator=torch.Generator().manual_seed(seed), **options)[0][0]

    if buckets.frames is None:
        return [run(seed) for seed in range(_SAMPLES_PER_PROMPT)]
    options["num_frames"] = buckets.usable_frames(buckets.frames)
    frames = run(0)
    return list(frames[:: -(-len(frames) // _FRAMES_SHOWN)])
