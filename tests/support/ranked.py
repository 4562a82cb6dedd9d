"""Checks that need several ranks. `test_training.py` runs this under torchrun, once for all."""

import contextlib
import itertools
import json
import sys
import threading
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import load_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.tensors import Codec, layout
from skerry.common.tensors.codec import Payload
from skerry.learner.client.inputs import RunInputs
from skerry.learner.core.plan import Apply, Encode, Fetched, Plan
from skerry.learner.device import parallel
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.ranks import Ranks
from skerry.learner.tasks.language import models
from skerry.learner.training import job
from skerry.learner.training.baseline import Baseline
from skerry.learner.weights import fragments, relay


class Recording(Baseline):
    losses = ()

    def step(self, tokens, loss=None):
        self.losses += (loss,)
        super().step(tokens, loss)


def load(recipe, *overrides, memory=None, trust=False):
    run = new_run("baseline", load_recipe(recipe, overrides))
    return job.Job(
        RunInputs(run, None, None, trust), Ranks(), memory or DeviceMemory(torch.device("cpu"))
    )


def whole_weights(model):
    tensors = fragments.trainable(model).items()
    return {name: getattr(it, "full_tensor", it.clone)().detach() for name, it in tensors}


OUT_OF_MEMORY = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def run_out_of_memory(model, phase, at_call):
    """Once, in the last layer."""
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == at_call:
            raise RuntimeError(OUT_OF_MEMORY) if at_call % 2 else torch.OutOfMemoryError("injected")

    def after_forward(_module, _inputs, output):
        if output.requires_grad != (phase == "scoring"):
            output.register_hook(fail) if phase == "backward" else fail()

    models.layers(model)[-1].mlp.register_forward_hook(after_forward)


def leave_weights_unused(model, rank):
    """As a router does: which MLP a pass skips differs between passes and between ranks."""
    calls = itertools.count(rank)
    for layer in models.layers(model):
        layer.mlp.register_forward_hook(
            lambda _m, _i, out: out.detach() if next(calls) % 3 else out
        )


def train(recipe, *overrides, fault=None):
    loaded = load(recipe, *overrides)
    if fault == "unused":
        leave_weights_unused(loaded.objective.model, loaded.ranks.rank)
    elif fault and loaded.ranks.rank == loaded.ranks.size - 1:
        run_out_of_memory(loaded.objective.model, *fault)
    with contextlib.closing(
        loaded.baseline(RunDir(recipe.with_name("unused")), Recording)
    ) as baseline:
        loaded.train(baseline)
    return {
        "losses": baseline.losses,
        "weights": whole_weights(loaded.objective.model),
        "local_values": sum(len(fragments.local(it)) for it in loaded.objective.model.parameters()),
        "held_out": loaded.measure(7).loss,
        "token_limits": loaded.ranks.each(loaded.passes.limit.tokens or 0),
    }


def collectives_of_a_step(recipe, *overrides):
    """Of the second step, in order, with a mark where the backward pass reaches the first layer."""
    with mock.patch.object(parallel, "_BUCKET_VALUES", 2000):
        loaded, seen = load(recipe, "tuning.method=full", *overrides), []
        rows = [loaded.objective.filler(8)] * 3
        loaded.gradients.compute(rows)

    def mark(_module, _inputs, output):
        output.register_hook(lambda _: seen.append("first layer"))

    def all_reduce(tensor, real=dist.all_reduce, **options):
        seen.append("vote" if tensor.dtype == torch.float64 else "gradients")
        return real(tensor, **options)

    models.layers(loaded.objective.model)[0].mlp.register_forward_hook(mark)
    with mock.patch.object(dist, "all_reduce", all_reduce):
        loaded.gradients.compute(rows)
    return seen


def rounds_match_those_of_one_rank(shards):
    """Uneven shards, empty ones, and blocks that straddle ranks. Returns each rank's share."""
    ranks, alone, models_ = Ranks(), Ranks(), []
    alone.rank, alone.size = 0, 1
    for _ in range(2):
        torch.manual_seed(0)
        sizes = (37, 11), (11, 1), (1, 300), (300, 5)
        models_.append(torch.nn.Sequential(*(torch.nn.Linear(*it) for it in sizes)))
        models_[-1][0].weight.data[5] = -0.0
    if shards:
        torch.distributed.fsdp.fully_shard(models_[1])
    tensors = fragments.specs(fragments.trainable(models_[0]))
    # The second fragment is a layer of one row, of which the second rank has nothing.
    pieces = [layout.Piece(index, 0, it.size) for index, it in enumerate(tensors)]
    cut = layout.Layout(tuple(tensors), (tuple(pieces[:2]), tuple(pieces[2:4]), tuple(pieces[4:])))
    whole, ours = (
        fragments.Weights(it, cut, r, False) for it, r in zip(models_, (alone, ranks), strict=True)
    )
    for fragment in range(3):
        values = ours.initial_values(fragment)
        assert ranks.rank or values.tobytes() == whole.initial_values(fragment).tobytes()
    for name in typing.get_args(Codec):
        for parameter in (it for model in models_ for it in model.parameters()):
            parameter.data.mul_(1.25)
        plan = Plan(encodes=tuple(Encode(fragment, name) for fragment in range(3)))
        pushes = whole.carry_out(plan)
        # Training goes on while the other rank's part has not come.
        with held_up(ours.relay, ranks):
            sent = ours.carry_out(plan)
        for mine, theirs in zip(sent, pushes, strict=True) if ranks.rank == 0 else ():
            mine.wait(mine.values)
            assert mine.data.tobytes() == theirs.data.tobytes()
        updates = [Payload(it.codec, it.values, it.data.copy()) for it in pushes]
        waiting = [Fetched(f, updates[f], False) for f in range(3)]
        with held_up(ours.relay, ranks), mock.patch.object(relay, "SMALL_BYTES", 0):
            ours.relay.share(lambda waiting=waiting: (Plan(), waiting))
            assert not ours.relay.has_delivered(updates[2])
        plan = Plan(tuple(Apply(f, updates[f], False, pushes[f], True) for f in range(3)))
        whole.carry_out(plan), ours.carry_out(ours.relay.share(lambda plan=plan: (plan, [])))
        torch.testing.assert_close(*map(whole_weights, models_), atol=0, rtol=0)
    fresh = [Payload.exact(np.full(size, 0.5, np.float32)) for size in cut.sizes]
    join = Plan(tuple(Apply(f, fresh[f], True, None, False) for f in range(3)), restart=True)
    ours.carry_out(part := ours.relay.share(lambda: (join, [])))
    assert all((it == 0.5).all() for it in whole_weights(models_[1]).values())
    assert not ours.relay._parts and not ours.relay._pushed and not ours.relay._numbers
    return ranks.each(sum(it.values.values for it in part.applies) / sum(cut.sizes))


@contextlib.contextmanager
def held_up(relay_, ranks):
    """No transfer between ranks can end inside the block."""
    relay_._pool.submit((gate := threading.Event()).wait)
    yield
    ranks.total([0])
    gate.set()


if __name__ == "__main__":
    recipe, out, cases = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    dist.init_process_group("gloo")
    results = {name: train(recipe, *flags, fault=fault) for name, (flags, fault) in cases.items()}
    for shard in ("ddp", "fsdp"):
        flags = f"train.shard={shard}", "train.micro_batch_size=2"
        results[f"{shard} collectives"] = collectives_of_a_step(recipe, *flags)
        results[f"{shard} join"] = rounds_match_those_of_one_rank(shard == "fsdp")
    if dist.get_rank() == 0:
        torch.save(results, out)
    dist.destroy_process_group()
