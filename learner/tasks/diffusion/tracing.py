"""Traces one call of a pipeline, to find how it calls its denoiser.

Pipelines differ in what they pass to the denoiser, in how they scale timesteps, and in how they
scale and fold latents. None of that is written down here. The pipeline's own call runs for one
step, with stand-ins for the denoiser and the scheduler's step, and stops as it starts to decode.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from skerry.common.errors import SkerryError, first_line
from skerry.learner.artifacts import hub_kernels
from skerry.learner.data.images import Size
from .pipelines import Pipeline

_DIGIT = 128
# With guidance off there is one row in the batch. Distilled guidance is trained at 1.
_OPTIONS = {"guidance_scale": 1.0, "use_resolution_binning": False, "clean_caption": False}


class _Decoding(Exception):
    pass


@dataclass
class _Seen:
    arguments: dict[str, Any]
    sample: Tensor
    timestep: float
    """The scheduler's timestep."""
    prediction: Tensor
    """What the pipeline made of an output of ones."""
    decoded: Tensor
    """The latents that the pipeline gave to the autoencoder."""


@dataclass(frozen=True)
class Folding:
    """Turns the autoencoder's latents into the denoiser's, by inverting what decoding does."""

    shape: torch.Size
    places: Tensor
    scale: Tensor
    offset: Tensor

    def __call__(self, latent: Tensor) -> Tensor:
        folded = torch.empty(self.shape.numel())
        folded[self.places.flatten()] = (
            (latent.float().cpu() - self.offset) / self.scale
        ).flatten()
        return folded.view(self.shape)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    """Replaces a method for a while. It keeps the signature, which pipelines inspect."""
    object.__setattr__(owner, name, functools.wraps(getattr(owner, name))(stand_in))
    try:
        yield
    finally:
        object.__delattr__(owner, name)


class Tracer:
    def __init__(
        self, pipeline: Pipeline, device: torch.device, dtype: torch.dtype, kernels: bool = False
    ) -> None:
        """With `kernels`, the text encoders use kernels from the Hub."""
        self._pipeline, self._device = pipeline, device
        self._loaded = loaded = pipeline.encoders(dtype)
        self._denoiser = getattr(loaded, pipeline.denoiser_name)
        for part in loaded.components.values():
            if isinstance(part, torch.nn.Module) and part is not self._denoiser:
                part.to(device)
            if kernels and isinstance(part, transformers.PreTrainedModel):
                hub_kernels.turn_on(part)
        # It would take its device from a part, which may be the denoiser that is on none.
        here = {"device": device, "_execution_device": device}
        loaded.__class__ = type(type(loaded).__name__, (type(loaded),), here)
        self._foldings: dict[Size, Folding] = {}

    @torch.no_grad()
    def encode(self, pixels: Tensor, size: Size) -> Tensor:
        """The denoiser's clean sample for one picture or clip, in a batch of one."""
        output = self._loaded.vae.encode(pixels[None].to(self._device))
        latent = output.latent_dist.mode() if hasattr(output, "latent_dist") else output[0]
        if size not in self._foldings:
            self._foldings[size] = self._folding(size)
        if latent.shape != self._foldings[size].places.shape:
            raise self._pipeline.refusal(
                "vae", "it is not given latents in the shape that it makes"
            )
        return self._foldings[size](latent)

    def condition(self, caption: str, size: Size) -> dict[str, Any]:
        """The denoiser's arguments. In place of the sample and the timestep they say how to make
        those, under `sample` and `timestep`."""
        seen, name = self._watch(caption, size, None), self._pipeline.denoiser_name
        arguments = dict(seen.arguments)
        first = next(iter(arguments))
        given, timestep = arguments.pop(first), arguments.pop("timestep", None)
        if given.shape != seen.sample.shape or len(given) != 1:
            raise self._pipeline.refusal(
                name, "it takes more than the noisy latents of one picture"
            )
        if seen.prediction.shape != given.shape or not bool((seen.prediction == 1).all()):
            raise self._pipeline.refusal(name, "its output is reworked before the scheduler's step")
        timestep = torch.as_tensor(math.nan if timestep is None else timestep)
        steps = self._loaded.scheduler.config.get("num_train_timesteps", 1000)
        ratio = timestep.float().mean().item() / seen.timestep
        scale = next((factor for factor in (1, 1 / steps) if abs(ratio / factor - 1) < 0.02), None)
        if scale is None:
            raise self._pipeline.refusal(name, "its timestep is not the scheduler's")
        arguments["return_dict"] = False
        how = {"sample": first, "timestep": {"scale": scale, "shape": list(timestep.shape[1:])}}
        return how | {"arguments": arguments}

    def _folding(self, size: Size) -> Folding:
        """Finds the folding by decoding zeros, a constant, and the digits of each index."""
        shape = self._watch("", size, None).sample.shape

        def decoded(values: Tensor) -> Tensor:
            return self._watch("", size, values.view(shape).float()).decoded

        offset, indexes = decoded(torch.zeros(shape)), torch.arange(shape.numel())
        scale = (decoded(torch.full(shape, _DIGIT)) - offset) / _DIGIT
        places, unit = torch.zeros_like(offset, dtype=torch.long), 1
        while unit < shape.numel():
            digits = (decoded(indexes // unit % _DIGIT) - offset) / scale
            places, unit = places + unit * digits.round().long(), unit * _DIGIT
        if not torch.equal(places.flatten().sort().values, indexes):
            raise self._pipeline.refusal(
                "vae", "its latents are more than the denoiser's, rearranged"
            )
        return Folding(shape, places, scale, offset)

    @torch.no_grad()
    def _watch(self, caption: str, size: Size, result: Tensor | None) -> _Seen:
        """`result` is what the scheduler's step is made to return."""
        loaded, seen = self._loaded, dict[str, Any]()
        signature, config = inspect.signature(self._denoiser.forward), self._denoiser.config

        def denoise(*arguments: Any, **options: Any) -> Any:
            bound = signature.bind(*arguments, **options).arguments
            seen.setdefault("arguments", dict(bound))
            ones = torch.ones_like(next(iter(bound.values())), dtype=torch.float32)
            if config.get("out_channels") == 2 * (config.get("in_channels") or 0):
                ones = torch.cat([ones, ones], 1)  # The second half is a variance.
            return (ones,) if bound.get("return_dict") is False else SimpleNamespace(sample=ones)

        def step(prediction: Tensor, timestep: Any, sample: Tensor, *_: Any, **options: Any) -> Any:
            if "sample" not in seen:
                seen.update(prediction=prediction, timestep=float(timestep), sample=sample)
            out = sample.float() if result is None else result.to(sample.device)
            return (
                (out, out)
                if options.get("return_dict") is False
                else SimpleNamespace(prev_sample=out)
            )

        def decode(latents: Tensor, *_: Any, **_options: Any) -> None:
            seen["decoded"] = latents.float().cpu()
            raise _Decoding

        known = inspect.signature(type(loaded).__call__).parameters
        options = {name: value for name, value in _OPTIONS.items() if name in known}
        options |= {"num_frames": size.frames} if size.frames else {}
        try:
            with (
                _replaced(self._denoiser, "forward", denoise),
                _replaced(loaded.scheduler, "step", step),
                _replaced(loaded.vae, "decode", decode),
                torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
            ):
                loaded(
                    prompt=caption,
                    height=size.height,
                    width=size.width,
                    num_inference_steps=2,
                    **options,
                )
        except _Decoding:
            if len(seen) == len(_Seen.__annotations__):
                return _Seen(**seen)
        except (torch.OutOfMemoryError, SkerryError):
            raise
        except Exception as error:  # Each pipeline has checks of its own.
            problem = f"it does not run on a prompt at {size}: {first_line(error).rstrip('.')}"
            raise self._pipeline.refusal("pipeline", problem) from None
        raise self._pipeline.refusal("pipeline", "it does not denoise, step and decode")
