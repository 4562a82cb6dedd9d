"""Checks that need several ranks. `test_training.py` runs this under torchrun, once for all."""

import functools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from skerry.common import layout
from skerry.common.codec import Payload
from skerry.common.recipe_file import load_recipe
from skerry.common.run import Run
from skerry.learner import job, models, weights
from skerry.learner.gauge import Gauge
from skerry.learner.plan import Apply, Plan, Snapshot
from skerry.learner.ranks import Ranks
from skerry.learner.solo import Solo
from skerry.learner.source import Source


class Recording(Solo):
    losses = ()

    def step(self, tokens, loss=None):
        self.losses += (loss,)
        super().step(tokens, loss)


def load(recipe, *overrides, gauge=None):
    run = Run.new("baseline", load_recipe(recipe, overrides))
    return job.Job(Source(run, None, None, False), Ranks(), gauge or Gauge(torch.device("cpu")))


def whole_weights(model):
    tensors = weights.trainable(model).items()
    return {name: getattr(it, "full_tensor", it.clone)().detach() for name, it in tensors}


def run_out_of_memory(model, phase, at_call):
    """Once, in the last layer."""
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == at_call:
            raise torch.OutOfMemoryError("injected")

    def after_forward(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(fail) if phase == "backward" else fail()

    models.layers(model)[-1].mlp.register_forward_hook(after_forward)


def train(recipe, *overrides, fault=None):
    loaded = load(recipe, *overrides)
    if fault and loaded.ranks.rank == loaded.ranks.size - 1:
        run_out_of_memory(loaded.objective.model, fault, at_call=4)
    solo = Recording(loaded.recipe, len(loaded.dataset), loaded.ranks)
    loaded.train(solo)
    return {
        "losses": solo.losses,
        "weights": whole_weights(loaded.objective.model),
        "micro_batch_sizes": loaded.ranks.each(loaded.gradients.micro_batch_size),
        "local_values": sum(len(weights._local(it)) for it in loaded.objective.model.parameters()),
        "held_out": loaded.held_out_loss(7),
    }


def echo(pushes):
    """The plan that applies each fragment's own push as its update."""
    updates = [Payload(it.codec, it.values, it.data.copy()) for it in pushes]
    return Plan(tuple(Apply(f, updates[f], False, pushes[f], True) for f in range(3)))


def sharded_rounds_match_whole_ones():
    """Uneven shards, an empty one, and blocks that straddle ranks."""
    ranks, models_ = Ranks(), []
    for _ in range(2):
        torch.manual_seed(0)
        sizes = (37, 11), (11, 1), (1, 300), (300, 5)
        models_.append(torch.nn.Sequential(*(torch.nn.Linear(*it) for it in sizes)))
    torch.distributed.fsdp.fully_shard(models_[1])
    cut = layout.split(weights.specs(weights.trainable(models_[0])), 3)
    whole, sharded = (weights.Weights(model, cut, ranks, False) for model in models_)
    for fragment in range(3):
        values = sharded.initial_values(fragment)
        assert ranks.rank or values.tobytes() == whole.initial_values(fragment).tobytes()
    for name in ("int4", "int8", "bf16", "fp32"):
        for parameter in (it for model in models_ for it in model.parameters()):
            parameter.data.mul_(1.25)
        plan = Plan(snapshots=tuple(Snapshot(fragment, name) for fragment in range(3)))
        pushes = whole.carry_out(plan)
        for ours, theirs in zip(sharded.carry_out(plan), pushes, strict=True):
            assert ranks.rank or ours.data.tobytes() == theirs.data.tobytes()
        plan = ranks.plan(functools.partial(echo, pushes))
        whole.carry_out(plan), sharded.carry_out(plan)
        torch.testing.assert_close(*map(whole_weights, models_), atol=0, rtol=0)
    return True


if __name__ == "__main__":
    recipe, out, cases = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    dist.init_process_group("gloo")
    results = {name: train(recipe, *flags, fault=fault) for name, (flags, fault) in cases.items()}
    results["rounds"] = sharded_rounds_match_whole_ones()
    if dist.get_rank() == 0:
        torch.save(results, out)
    dist.destroy_process_group()
