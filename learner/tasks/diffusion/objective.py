"""The diffusion objectives: noise, velocity, the clean sample, and flow matching.

The velocity is that of Salimans and Ho (arXiv 2202.00512). Flow matching draws its noise level from
the logit-normal distribution, and shifts it, as in Esser et al. (arXiv 2403.03206).
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skerry.learner.device.precision import autocast, to_device
from skerry.learner.tasks.interface import MicroBatch, Objective
from .latents import Encoded
from .pipelines import Pipeline


@dataclass(frozen=True)
class Noised:
    """A row, and what decides its noise."""

    encoded: Encoded
    seed: int
    level: float
    """The quantile of the row's timestep, from 0 to 1."""
    targets: int = 1

    @property
    def tokens(self) -> int:
        return self.encoded.tokens

    @property
    def group(self) -> str:
        """Rows share a pass if all their tensors have the same shapes."""
        return f"{self.encoded.size} {_shapes(self.encoded.condition)}"


def _shapes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shapes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shapes(item) for item in value]
    return tuple(value.shape) if isinstance(value, Tensor) else value


def collate(values: Sequence[Any], device: torch.device) -> Any:
    """Batches rows' arguments. Those with a first dimension of 1 are joined, others shared."""
    first = values[0]
    if isinstance(first, dict):
        return {key: collate([value[key] for value in values], device) for key in first}
    if isinstance(first, list):
        if len(first) == 1:
            return [collate(value, device) for value in values]
        return [collate(column, device) for column in zip(*values, strict=True)]
    if isinstance(first, Tensor):
        joined = torch.cat(list(values)) if first.shape[:1] == (1,) else first
        return to_device(joined, device)
    return first


def predict(denoiser: Any, rows: Sequence[Encoded], noisy: Tensor, timesteps: Tensor) -> Tensor:
    how = rows[0].condition
    arguments = collate([row.condition["arguments"] for row in rows], noisy.device)
    shape = how["timestep"]["shape"]
    timesteps = (timesteps * how["timestep"]["scale"]).view(-1, *[1] * len(shape))
    arguments |= {
        how["sample"]: noisy,
        "timestep": to_device(timesteps, noisy.device).expand(-1, *shape),
    }
    output: Tensor = denoiser(**arguments)[0]
    return output[:, : noisy.shape[1]].float()


class Process:
    """How a scheduler mixes a sample with noise, and what it has the denoiser predict."""

    def __init__(self, pipeline: Pipeline) -> None:
        scheduler = pipeline.outline.scheduler
        config = scheduler.config
        self._steps = config.get("num_train_timesteps", 1000)
        self._shift = config.get("flow_shift") or config.get("shift") or 1.0
        is_flow = "Flow" in type(scheduler).__name__ or config.get("use_flow_sigmas")
        self.target = "flow" if is_flow else config.get("prediction_type", "epsilon")
        self._signal: Any = getattr(scheduler, "alphas_cumprod", None)
        is_known = self.target in ("epsilon", "v_prediction", "sample") and self._signal is not None
        if not is_flow and not is_known:
            raise pipeline.refusal("scheduler", "it is neither a DDPM-like nor a flow-matching one")

    def mix(self, clean: Tensor, noise: Tensor, level: float) -> tuple[Tensor, float, Tensor]:
        """The noisy sample, its timestep, and the target."""
        if self.target == "flow":
            odds = self._shift * math.exp(
                statistics.NormalDist().inv_cdf(min(max(level, 1e-6), 1 - 1e-6))
            )
            share = odds / (1 + odds)
            return (1 - share) * clean + share * noise, share * self._steps, noise - clean
        timestep = min(int(level * self._steps), self._steps - 1)
        power = float(self._signal[timestep])
        kept, lost = math.sqrt(power), math.sqrt(1 - power)
        targets = {"epsilon": noise, "sample": clean, "v_prediction": kept * noise - lost * clean}
        return kept * clean + lost * noise, timestep, targets[self.target]


class Denoising(Objective[Noised]):
    def __init__(
        self,
        model: Any,
        process: Process,
        device: torch.device,
        dtype: torch.dtype,
        largest: Encoded,
    ) -> None:
        self.model, self.device, self.dtype = model, device, dtype
        self._process, self._largest = process, largest
        self.can_checkpoint = model._supports_gradient_checkpointing

    def checkpoint(self, on: bool) -> None:
        if on:
            self.model.enable_gradient_checkpointing()
        else:
            self.model.disable_gradient_checkpointing()

    def batches(self, examples: Sequence[Noised], limit: MicroBatch) -> list[Sequence[Noised]]:
        """A step takes the ledger's rows as they come, with passes of its own for each bucket."""
        ordered = sorted(examples, key=lambda example: (-example.tokens, example.group))
        groups = (
            list(group) for _, group in itertools.groupby(ordered, lambda example: example.group)
        )
        return [batch for group in groups for batch in Objective.batches(self, group, limit)]

    def filler(self, length: int) -> Noised:
        return Noised(self._largest, 0, 0.5)

    def loss(self, examples: Sequence[Noised], factor: float = 1.0) -> Tensor:
        """The sum of each row's mean squared error. Noise is drawn on the CPU, alike everywhere."""
        mixed = []
        for example in examples:
            clean, random = example.encoded.sample, torch.Generator().manual_seed(example.seed)
            mixed.append(
                self._process.mix(clean, torch.randn(clean.shape, generator=random), example.level)
            )
        noisy, timesteps, targets = zip(*mixed, strict=True)
        rows, times = (
            [example.encoded for example in examples],
            torch.tensor(timesteps, dtype=torch.float32),
        )
        with autocast(self.device, self.dtype):
            output = predict(self.model, rows, to_device(torch.cat(noisy), self.device), times)
        errors = output - to_device(torch.cat(targets), self.device)
        return factor * errors.square().flatten(1).mean(1).sum()
