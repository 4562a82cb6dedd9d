"""What `skerry doctor` runs on a device: `python -m skerry.learner.checks RECIPE OUT CHECK...`.

Each check that ends adds a line to OUT, so that a crash or a hang is known to be the next one's.
"""

import json
import os
import sys
import traceback
import typing
from pathlib import Path

import torch
from torch import Tensor

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_file import amend, load_recipe
from skerry.common.errors import first_line
from skerry.common.process import exits, hardware
from skerry.common.tensors import Codec
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.layout import BLOCK
from .client.inputs import RunInputs
from .core.plan import Apply
from .device import placement, process_group, sizing
from .device.memory import DeviceMemory
from .device.precision import compute_dtype
from .device.ranks import Ranks
from .tasks.interface import MicroBatch
from .tasks.language import models
from .tasks.language.objective import CausalLM
from .tasks.language.task import LanguageTask
from .training.job import Job
from .weights import fragments
from .weights.anchors import Anchor, HostAnchor

_CPU = torch.device("cpu")
_PROBED_BYTES, _PROBED_TOKENS = 1 << 30, 2048


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


class Checks:
    """Each check returns a sentence with its result, or raises."""

    def __init__(self, recipe: Recipe, ranks: Ranks, memory: DeviceMemory) -> None:
        self._recipe, self._ranks, self._memory, self._device = recipe, ranks, memory, memory.device

    def _job(self, *overrides: str) -> Job:
        run = new_run("baseline", amend(self._recipe, Path("recipe"), overrides))
        return Job(RunInputs(run), self._ranks, self._memory)

    def device(self) -> str:
        dtype, name = compute_dtype(self._recipe, self._device), "the CPU"
        if self._device.type == "cuda":
            card = torch.cuda.get_device_properties(self._device)
            name = f"{card.name}, sm_{card.major}{card.minor}, CUDA {torch.version.cuda}"
        ones = torch.ones(64, 64, dtype=dtype, device=self._device)
        _require(bool((ones @ ones == 64).all()), "A product of matrices came out wrong.")
        kind = str(dtype).removeprefix("torch.")
        return f"{name}, {self._memory.capacity() / 1e9:.0f} GB to use, passes in {kind}"

    def codecs(self) -> str:
        """Encodes a delta and applies an update, with the anchor on the device and on the host."""
        random = torch.Generator().manual_seed(0)
        start, change = torch.randn(2, 2000 * BLOCK, generator=random)
        change *= torch.logspace(-8, 0, len(change))

        def bits(kind: type[Anchor], device: torch.device, home: torch.device, codec: str) -> bytes:
            own = start.to(device, copy=True)
            anchor = kind([(own, 0)], len(own), device, home)
            own += change.to(device)
            push = anchor.encode_delta([(own, 0)], codec)
            push.wait(push.values)
            update = Payload(codec, push.values, push.data.copy())
            anchor.apply([(own, 0)], Apply(0, update, False, push, True))
            return bytes(push.data) + bytes(own.cpu().numpy())

        names = typing.get_args(Codec)
        for name in names:
            found = {bits(Anchor, self._device, home, name) for home in (self._device, _CPU)}
            _require(found == {bits(HostAnchor, _CPU, _CPU, name)}, f"{name} gives other bits.")
        return f"all {len(names)} give the bits of the CPU's kernels"

    def gradient(self) -> str:
        gap = max(self._gap(f"tuning.method={method}") for method in ("lora", "full"))
        return f"packed rows and the chunked loss are off a plain float32 pass by {gap:.1e}"

    def all_reduce(self) -> str:
        gap = self._gap("tuning.method=full", "train.shard=ddp")
        backend = torch.distributed.get_backend()
        return f"{self._ranks.size} ranks over {backend} are off by {gap:.1e}"

    def sharding(self) -> str:
        gap = self._gap("tuning.method=full", "train.shard=fsdp")
        return f"FSDP2 on {self._ranks.size} ranks is off by {gap:.1e}"

    def _gap(self, *overrides: str) -> float:
        """The relative error of a step's gradient, against a stock model's on the CPU."""
        job = self._job(*overrides, "train.max_grad_norm=null")
        fast, rows = job.objective, [job.dataset.example(index, None) for index in range(16)]
        assert isinstance(fast, CausalLM) and isinstance(job.task, LanguageTask)
        _require(fast.packs and fast.transform is not None, "The model fell back to a slow path.")
        for _ in range(2):  # Sharded ranks vote in their first step, and not in their second.
            job.gradients.compute(rows[self._ranks.rank :: self._ranks.size])
        base = job.task.data.base
        stock = models.tune(models.load(job.recipe, base, torch.float32), job.recipe, base)
        for row in rows:
            ids, labels = torch.tensor([row.input_ids]), torch.tensor([row.labels])
            share = row.targets / sum(row.targets for row in rows)
            (share * stock(input_ids=ids, labels=labels).loss).backward()
        ours, theirs = (_whole_gradient(model) for model in (fast.model, stock))
        gap = float((ours - theirs).norm() / theirs.norm())
        limit = 1e-3 if fast.dtype == torch.float32 else 0.05
        _require(gap < limit, f"The gradient is off by {gap:.1%}.")
        return gap

    def memory(self) -> str:
        """Checks the probe and the recovery from an overflow. On a GPU both keep to a gigabyte."""
        memory = self._memory
        if not memory.can_probe:
            return f"a CPU is not probed: by an estimate, a pass takes {self._job().passes.limit}"
        total = torch.cuda.mem_get_info(self._device)[1]
        os.environ[hardware.SHARERS_VARIABLE] = str(max(2, total // _PROBED_BYTES))
        memory.release()
        memory.keep_to_share()
        # Long rows, since a card without flash attention launches kernels for each row.
        long_rows = f"model.config={{max_position_embeddings: {_PROBED_TOKENS}}}"
        job = self._job("train.batch_size=1000", long_rows, "data.packing=true")
        limit, length = job.passes.limit, job.longest
        rows = [job.objective.filler(length)] * ((limit.tokens or 0) // length)
        job.gradients.compute(rows)
        share = memory.peak() / memory.capacity()
        _require(share <= sizing.CAP + 0.05, f"A probed pass took {share:.0%} of the memory.")
        job.passes.limit = too_much = MicroBatch(rows=3 * len(rows))
        job.gradients.compute(3 * rows)
        _require(job.passes.limit != too_much, "A pass of three times the limit still fitted.")
        return f"the probe filled {share:.0%} of its room, and a step survived running out"


def _whole_gradient(model: torch.nn.Module) -> Tensor:
    grads = (parameter.grad for parameter in fragments.trainable(model).values())
    return torch.cat(
        [
            getattr(grad, "full_tensor", grad.detach)().cpu().view(-1)
            for grad in grads
            if grad is not None
        ]
    )


def main(recipe: str, out: str, *names: str) -> None:
    hardware.tune_allocators()
    exits.log_to_stderr()
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        placement.require_gpu()
    with process_group.joined(silence_seconds=30) as (ranks, memory):
        checks = Checks(load_recipe(Path(recipe)), ranks, memory)
        for name in names:
            try:
                passed, detail = True, getattr(checks, name.replace("-", "_"))()
            except Exception as error:
                if ranks.size > 1:  # The others may be inside a collective.
                    raise
                traceback.print_exc()
                passed, detail = False, first_line(error)
            if ranks.rank == 0:
                with open(out, "a") as file:
                    print(json.dumps([passed, detail]), file=file)


if __name__ == "__main__":
    with exits.plain_errors():
        main(*sys.argv[1:])
