"""Real training of a tiny transformer, by the real coordinator, merge and replica code, in one
process on a simulated clock. An arm takes seconds. `benchmarks/quality.py` uses it.
"""

import functools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from skerry.common.config.recipe import Recipe
from skerry.common.config.run import Spec
from skerry.common.protocol import slabs
from skerry.common.tensors import layout
from skerry.common.tensors.codec import encoded_size
from skerry.learner.core.rows import RowOrder
from skerry.learner.device.ranks import Ranks
from skerry.learner.fleet import schedule
from skerry.learner.training import optimizers
from skerry.learner.weights import fragments
from skerry.syncer.core import policy
from testbed.sim.learner import Learner
from testbed.sim.world import World

WIDTH, LENGTH, HEADS, SYMBOLS, RANK = 48, 32, 2, 96, 8
STEP_SECONDS = 0.5
"""Of any fleet, once the batch is dealt by speed."""
NEAR = 0.1
"""A delay, in steps each way."""


class Linear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * 0.02)
        self.down = self.up = None

    def adapt(self):
        outputs, inputs = self.weight.shape
        self.down = nn.Parameter((2 * torch.rand(RANK, inputs) - 1) / math.sqrt(inputs))
        self.up = nn.Parameter(torch.zeros(outputs, RANK))

    def forward(self, x):
        weight = self.weight if self.up is None else self.weight.addmm(self.up, self.down, alpha=2)
        return functional.linear(x, weight)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.out = Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, WIDTH)
        self.expand, self.contract = Linear(WIDTH, 4 * WIDTH), Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        mixed = self.mix(functional.layer_norm(x, (WIDTH,))).unflatten(-1, (3, HEADS, -1))
        seen = functional.scaled_dot_product_attention(
            *mixed.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        return x + self.contract(self.expand(functional.layer_norm(x, (WIDTH,))).relu())


class Transformer(nn.Module):
    """66,000 parameters, on characters. Written out, since it steps 3x faster than a Llama."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Parameter(torch.randn(SYMBOLS, WIDTH) * 0.02)
        self.embed_place = nn.Parameter(torch.randn(LENGTH, WIDTH) * 0.02)
        self.layers = nn.Sequential(Block(), Block())
        self.lm_head = nn.Parameter(torch.randn(SYMBOLS, WIDTH) * 0.02)

    def forward(self, rows):
        x = self.layers(functional.embedding(rows[:, :-1], self.embed) + self.embed_place)
        logits = functional.linear(functional.layer_norm(x, (WIDTH,)), self.lm_head)
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@functools.cache
def rows_of(path):
    """Training rows, and every tenth stretch of 16 rows held out."""
    text = np.frombuffer(Path(path).read_bytes()[:1_200_000], np.uint8).astype(np.int64)
    symbols = torch.from_numpy(np.clip(text - 31, 0, SYMBOLS - 1))
    rows = symbols.unfold(0, LENGTH + 1, LENGTH)
    is_held_out = torch.arange(len(rows)) // 16 % 10 == 0
    return rows[~is_held_out], rows[is_held_out][::2]


@dataclass(frozen=True)
class Task:
    text: str
    method: str = "full"
    start: str | None = None
    """Weights to fine-tune."""
    steps: int = 400
    schedule: str = "cosine"
    batch: int = 16
    """Rows in one step of the baseline, and of the whole fleet."""
    optimizer: str = "adamw"

    @property
    def first_rate(self):
        """Where the search for the best one begins."""
        return 0.016 if self.method == "lora" else 0.008

    def rows(self):
        return rows_of(self.text)[0]

    def loss(self, model, indexes):
        return model(self.rows()[indexes])

    def model(self, seed):
        torch.manual_seed(seed)
        model = Transformer()
        if self.start:
            model.load_state_dict(torch.load(self.start, weights_only=True))
        if self.method == "lora":
            for linear in [
                it for it in model.requires_grad_(False).modules() if isinstance(it, Linear)
            ]:
                linear.adapt()
        return model

    @torch.no_grad()
    def held_out_loss(self, model):
        rows = rows_of(self.text)[1]
        return sum(model(part).item() * len(part) for part in rows.split(128)) / len(rows)

    def train_section(self, lr, seed):
        own = {"schedule": self.schedule, "optimizer": self.optimizer, "max_steps": self.steps}
        return {"lr": lr, "seed": seed, "total_batch_size": self.batch, **own}

    def step(self, model, optimizer, recipe, spans, rate):
        parameters = [it for group in optimizer.param_groups for it in group["params"]]
        for parameter in parameters:
            parameter.grad = None
        self.loss(model, RowOrder(len(self.rows()), recipe.train.seed).indexes(spans)).backward()
        gradients = [it.grad for it in parameters]
        if (norm := math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist())) > 1:
            torch._foreach_div_(gradients, norm)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()


def baseline(task, lr, seed):
    recipe = Recipe(model={"name": "m"}, data={"path": "d"}, train=task.train_section(lr, seed))
    model, batch = task.model(seed), task.batch
    optimizer = optimizers.make_optimizer(recipe, model)
    for step in range(task.steps):
        rate = schedule.learning_rate(recipe, (step + 0.5) / task.steps)
        task.step(model, optimizer, recipe, ((step * batch, (step + 1) * batch),), rate)
    return model


@functools.lru_cache(64)
def wire_bytes(payload):
    count = slabs.count(payload.codec, payload.values)
    return sum(slabs.wire_bytes(slabs.pack(payload, index)) for index in range(count))


@dataclass(frozen=True)
class Arm:
    speeds: tuple = (1, 1)
    delays: tuple = (NEAR,)
    """Steps each way. They go round the learners."""
    sync: dict = field(default_factory=dict)
    outer: dict = field(default_factory=dict)
    kill_every: float | None = None
    """Seconds."""
    budget: float | None = None
    """`sync.auto_bytes_per_second`, as a multiple of what int4 takes at interval 24."""
    applies_factor: bool = True
    """Off, the learners are loops with a schedule of their own."""
    busy_rows: int = 0
    """The rows that fill a learner."""
    policy: dict = field(default_factory=dict)
    """Other values for constants of `policy.py`."""
    fault: str | None = None
    """One of `FAULTS`, which the first learner has from a tenth of the run on."""


def _noise(step):
    return torch.randn_like(step) * step.square().mean().sqrt()


def _few(step):
    return 3000 * step * (torch.rand_like(step) < 1e-4)


# What becomes of a step, given how many steps the fault has lasted.
FAULTS = {
    "noise that grows 10% a step": lambda step, age: (
        step + 0.1 * 1.1 ** min(age, 200) * _noise(step)
    ),
    "steps 20 times too long": lambda step, _: 20 * step,
    "steps 4 times too long": lambda step, _: 4 * step,
    "the sign flipped": lambda step, _: -step,
    "noise in place of steps": lambda step, _: 2 * _noise(step),
    "no steps at all": lambda step, _: 0 * step,
    "a few huge values": lambda step, _: step + _few(step),
}


class Trainer(Learner):
    """The simulated learner, with a model in place of noise."""

    def __init__(self, world, name, step_seconds, delay):
        self.model = world.task.model(world.run.recipe.train.seed)
        self.held = fragments.Weights(self.model, world.spec.layout, Ranks(), offload=False)
        self.optimizer = optimizers.make_optimizer(world.run.recipe, self.model)
        options = {"slowness": delay / NEAR, "follows_schedule": world.arm.applies_factor}
        super().__init__(world, name, step_seconds, **options)
        self.replica.busy_tokens = LENGTH * world.arm.busy_rows

    def load(self, *_):
        return [True] * len(self.world.initial)

    def carry_out(self, plan):
        if plan.restart:
            self.optimizer.state.clear()
        payloads = self.held.carry_out(plan)
        received = [it.values for it in plan.applies if not it.whole]
        self.world.bytes += sum(map(wire_bytes, [*payloads, *received]))
        return payloads

    def train(self, plan):
        self.world.began = self.world.began or self.world.now
        if not self.world.arm.applies_factor:
            plan = replace(plan, lr_scale=1.0)
        rate = self.schedule.next(plan, is_cold=not self.optimizer.state)
        fault = self.name == "l0" and plan.progress > 0.1 and self.world.arm.fault
        trained = fragments.trainable(self.model).values() if fault else ()
        before = {it: it.detach().clone() for it in trained}
        self.world.task.step(self.model, self.optimizer, self.world.run.recipe, plan.rows, rate)
        self.world.fault_age += bool(fault)
        for parameter, old in before.items():
            parameter.data.copy_(old + FAULTS[fault](parameter.data - old, self.world.fault_age))
        return LENGTH * sum(stop - start for start, stop in plan.rows)


@dataclass(frozen=True)
class Outcome:
    interval: float
    sent: float
    """A learner's bytes, both ways, for each parameter and each step of one trainer."""
    speed_up: float
    """Over one learner of the fleet's mean speed, from the first step to the last merge."""


def fleet(task, lr, seed, arm):
    """The merged model, and its outcome."""
    with mock.patch.dict(vars(policy), arm.policy):
        model, world = simulate(task, lr, seed, arm)
    learners, state = len(arm.speeds), world.state
    return model, Outcome(
        interval=state.realized_sum / max(1, state.realized_count),
        sent=world.bytes / world.spec.layout.parameters / learners / task.steps,
        speed_up=learners * task.steps * STEP_SECONDS / (world.now - world.began),
    )


def simulate(task, lr, seed, arm):
    model, learners = task.model(seed), len(arm.speeds)
    sections = {
        "train": task.train_section(lr, seed),
        "tuning": {"method": task.method},
        "sync": arm.sync,
        "outer": arm.outer,
    }
    sections["model"] = {"name": "m", "init": "pretrained" if task.start else "random"}
    recipe = Recipe(data={"path": "d"}, **sections)
    cut = layout.split(
        fragments.specs(fragments.trainable(model)),
        recipe.fragments(0),
        recipe.sync.layout == "strided",
    )
    if arm.budget:
        rate = arm.budget * encoded_size("int4", sum(cut.sizes)) / (24 * STEP_SECONDS)
        sections["sync"] = arm.sync | {"auto_bytes_per_second": rate}
    held = fragments.Weights(model, cut, Ranks(), offload=False)
    initial = [held.initial_values(fragment) for fragment in range(len(cut.sizes))]
    spec = Spec(cut, (), len(task.rows()))
    if not arm.applies_factor:
        sections["task"] = "custom"
    world = World(
        seed, wait_for=learners, latency=NEAR * STEP_SECONDS, start=(spec, initial), **sections
    )
    world.report_seconds = STEP_SECONDS / 2
    world.task, world.arm = task, arm
    world.bytes = world.fault_age = world.began = 0

    def start(index):
        alone = STEP_SECONDS * sum(arm.speeds) / arm.speeds[index]
        return Trainer(world, f"l{index}", alone, arm.delays[index % len(arm.delays)])

    world.learners += map(start, range(learners))

    def restart(index):
        world.learners[index] = start(index)

    def kill(count):
        world.learners[count % learners].exit()
        world.later(10 * STEP_SECONDS, restart, count % learners)
        world.later(arm.kill_every, kill, count + 1)

    if arm.kill_every:
        world.later(arm.kill_every, kill, seed)
    world.run_until(lambda: world.state.finished, seconds=10**5)
    masters = [fragment.master for fragment in world.head.store.fragments]
    model.load_state_dict(fragments.unpack(cut, masters), strict=False)
    return model, world
