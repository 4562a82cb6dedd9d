"""The public API for a user's own code, and the examples that show it."""

import difflib
import itertools
import json
import runpy
import sys
import threading
from collections import Counter

import pytest
import safetensors.torch
import torch
import transformers
from torch.utils.data import DataLoader

from skerry.cli.local import results
from skerry.common.config.recipe_file import load_recipe
from skerry.learner import FleetCallback, SkerryError, connect
from skerry.learner.artifacts import quantization
from skerry.learner.fleet import schedule
from testbed import tiny
from testbed.harness import SKERRY, call, refusal, torchrun, wait_for
from testbed.toy import Toy
from tests.support import ROOT

EXAMPLES = ROOT / "examples"
LOOP = EXAMPLES / "own_loop"


def example(cluster, name, script, *arguments):
    env = {"SKERRY_JOIN": cluster.join.read_text()}
    return cluster.spawn(
        name, ["env", "-C", cluster.folder, sys.executable, LOOP / script, *arguments], env
    )


def accuracy(cluster, out):
    results.export_run(cluster.directory, out)
    script = runpy.run_path(str(LOOP / "alone.py"))
    (model := script["network"]()).load_state_dict(
        safetensors.torch.load_file(out / "model.safetensors")
    )
    pictures, labels = script["bars"](1000)
    return (model(pictures).argmax(1) == labels).float().mean()


@pytest.mark.long
def test_a_script_joins_with_five_lines_survives_a_kill_and_exports(cluster, tmp_path):
    alone, joined = (
        (LOOP / name).read_text().splitlines() for name in ("alone.py", "in_a_fleet.py")
    )
    changes = Counter(line[0] for line in difflib.ndiff(alone, joined) if line[1:].strip())
    assert (changes["+"], changes["-"]) == (5, 0)
    cluster.recipe.write_text((LOOP / "recipe.yaml").read_text())
    cluster.start("--wait-for=2", "--set=sync.lease_seconds=8")
    victim, survivor = (example(cluster, name, "in_a_fleet.py") for name in "ab")
    cluster.await_rounds(8)
    victim.kill()
    again = example(cluster, "again", "in_a_fleet.py")
    survivor.succeeds(), again.succeeds()
    assert "lost" in [it["cause"] for it in cluster.events("leave")]
    assert cluster.status()["state"] == "finished" and accuracy(cluster, tmp_path / "out") > 0.75


def test_the_example_with_a_sampler(cluster, tmp_path):
    cluster.start(train={"epochs": 10, "total_batch_size": 48})
    example(cluster, "a", "with_sampler.py").succeeds()
    rows = cluster.status()["rows"]
    assert (rows["total"], rows["merged"], rows["repeated"]) == (20_000, 20_000, 0)
    assert accuracy(cluster, tmp_path / "out") > 0.75


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sampler_covers_every_row_through_a_reset_and_the_rate_follows(cluster, workers):
    cluster.start("--wait-for=2", train={"epochs": 2, "batch_size": 3}, sync={"interval_steps": 8})
    recipe, seen, rates = load_recipe(cluster.recipe), Counter(), []

    def learn(name):
        model = Toy()
        optimizer = torch.optim.SGD(model.parameters(), lr=5.0)
        with connect(model, cluster.join, name=name, rows=301) as fleet:
            scheduler = fleet.scheduler(optimizer)
            # Only the main thread forks: a child would hang as it frees its PyAV state.
            forked, steps = workers * (name == "b"), 0
            loader = DataLoader(range(301), batch_sampler=fleet.sampler, num_workers=forked)
            while not fleet.finished:
                for batch in loader:
                    seen.update(batch.tolist())
                    share = schedule.learning_rate(recipe, fleet.progress) / recipe.peak_lr
                    if name == "a":
                        rates.append(
                            (optimizer.param_groups[0]["lr"], 5 * share * fleet._plan.lr_scale)
                        )
                    model.train_step(float("nan") if (name, steps) == ("b", 20) else 0.01)
                    threading.Event().wait(0.02)
                    scheduler.step()
                    fleet.step(tokens=len(batch))
                    steps += 1

    (other := threading.Thread(target=learn, args="a", daemon=True)).start()
    learn("b")
    wait_for(lambda: not other.is_alive())
    rows = cluster.status()["rows"]
    assert rows["merged"] == 602 and rows["repeated"] > 0
    assert min(seen[row] for row in range(301)) >= 2 and seen.total() < 602 + rows["repeated"] + 60
    assert all(found == pytest.approx(wanted) for found, wanted in rates)


def test_a_total_batch_is_dealt_to_loops_by_their_speed_and_needs_the_sampler(cluster):
    cluster.start("--wait-for=2", train={"max_tokens": 10**9, "total_batch_size": 16})
    sizes, is_over = {"slow": [], "fast": []}, threading.Event()

    def learn(name, row_seconds):
        with connect(model := Toy(), cluster.join, name=name, rows=10**5) as fleet:
            while not is_over.is_set():
                for batch in itertools.takewhile(lambda _: not is_over.is_set(), fleet.sampler):
                    model.train_step(0.01)
                    sizes[name].append(len(batch))
                    is_over.wait(row_seconds * len(batch))
                    fleet.step(tokens=len(batch))

    for it in (("slow", 0.03), ("fast", 0.01)):
        threading.Thread(target=learn, args=it, daemon=True).start()
    wait_for(lambda: sizes["slow"][-3:] == [4] * 3 and sizes["fast"][-3:] == [12] * 3)
    assert cluster.status()["total_batch_size"] == 16
    is_over.set()
    wait_for(lambda: len(cluster.events("leave")) == 2)
    with pytest.raises(SkerryError, match=r"must take its batches from fleet\.sampler"):
        connect(Toy(), cluster.join)


def test_a_ledger_needs_its_sampler(cluster):
    cluster.start(train={"epochs": 1})
    with pytest.raises(SkerryError, match=r"needs rows=len\(dataset\)"):
        connect(Toy(), cluster.join)
    with (
        pytest.raises(SkerryError, match="batch_sampler"),
        connect(Toy(), cluster.join, rows=9) as it,
    ):
        it.step(1)


WRAPPED = """
import sys, torch, torch.distributed as dist, torch.distributed.fsdp
from skerry.learner import connect

dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
model[0].bias.requires_grad_(False)
shard = torch.distributed.fsdp.fully_shard
model = shard(model) if sys.argv[2] == "fsdp" else torch.nn.parallel.DistributedDataParallel(model)
optimizer, rows = torch.optim.SGD(model.parameters(), 0.05), torch.arange(303.0).view(-1, 3) / 303
with connect(model, sys.argv[1], name=sys.argv[2], rows=len(rows)) as fleet:
    while not fleet.finished:
        for batch in torch.utils.data.DataLoader(rows, batch_sampler=fleet.sampler):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            fleet.step(len(batch))
dist.destroy_process_group()
"""


@pytest.mark.long
def test_ddp_and_fsdp_modules_share_a_run(cluster, tmp_path):
    cluster.start("--wait-for=2", train={"epochs": 5, "batch_size": 4})
    (script := tmp_path / "wrapped.py").write_text(WRAPPED)
    for learner in [
        cluster.spawn(it, [*torchrun(2), script, cluster.join, it]) for it in ("ddp", "fsdp")
    ]:
        learner.succeeds()
    status = cluster.status()
    assert status["rows"]["merged"] == 505 and all(it["merged_steps"] for it in status["learners"])
    assert set(results.load_trained(cluster.directory).tensors) == {
        "0.weight",
        "1.weight",
        "1.bias",
    }


@pytest.mark.long
def test_the_trainer_example_and_trl_share_a_run(cluster, model, tmp_path):
    import datasets
    import trl

    cluster.start("--wait-for=2", train={"max_tokens": 30_000})
    other, rates, fleet = (
        example(cluster, "trainer", "trainer.py", model),
        [],
        FleetCallback(cluster.join),
    )

    factors = []

    class Watcher(transformers.TrainerCallback):
        def on_optimizer_step(self, *_, optimizer, **__):
            plan = fleet._fleet.plan
            factors.append(plan.lr_scale)
            rates.append(
                (optimizer.param_groups[0]["lr"], 3e-4 * (1 - plan.progress) * factors[-1])
            )

    rows = datasets.Dataset.from_dict({"text": [f"{it} and 1 make {it + 1}." for it in range(99)]})
    settings = {"max_steps": 10**5, "learning_rate": 3e-4, "bf16": False, "save_strategy": "no"}
    arguments = trl.SFTConfig(str(tmp_path / "trl"), gradient_accumulation_steps=2, **settings)
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    trl.SFTTrainer(network, arguments, train_dataset=rows, callbacks=[fleet, Watcher()]).train()
    other.succeeds()
    status = cluster.status()
    assert status["state"] == "finished" and all(it["merged_steps"] for it in status["learners"])
    assert all(found == pytest.approx(wanted) for found, wanted in rates) and rates[-1][0] < 1e-4
    assert min(factors) < 0.9 and status["policy"]["rule"] == "automatic"
    for name, tensor in results.load_trained(cluster.directory).tensors.items():
        torch.testing.assert_close(network.get_parameter(name), tensor, atol=1e-3, rtol=0)


def test_trls_qlora_joins_though_it_makes_its_adapter_bfloat16(cluster, tmp_path):
    import datasets
    import peft
    import trl

    cluster.start(train={"max_tokens": 600})
    config = transformers.LlamaConfig(**tiny.SMALL | {"hidden_size": 64, "intermediate_size": 64})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    options = quantization.loader_options(torch.bfloat16, torch.device("cpu"))
    trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options),
        trl.SFTConfig(str(tmp_path / "trl"), max_steps=10**5, use_cpu=True, save_strategy="no"),
        train_dataset=datasets.Dataset.from_dict({"text": ["one", "and two"] * 8}),
        processing_class=tiny.tokenizer(),
        peft_config=peft.LoraConfig(target_modules=["v_proj"]),
        callbacks=[FleetCallback(cluster.join)],
    ).train()
    tensors = results.load_trained(cluster.directory).tensors
    assert cluster.status()["state"] == "finished" and all(it.any() for it in tensors.values())


def test_trainers_with_one_seed_take_their_rows_in_other_orders(cluster, model, tmp_path):
    cluster.start()
    network, orders = transformers.AutoModelForCausalLM.from_pretrained(model), []

    def collate(rows):
        orders[-1] += rows
        return dict.fromkeys(("input_ids", "labels"), torch.tensor(rows)[:, None].repeat(1, 3))

    for _ in range(2):
        orders.append([])
        arguments = transformers.TrainingArguments(
            str(tmp_path / "out"), max_steps=2, save_strategy="no"
        )
        callbacks = [FleetCallback(cluster.join)]
        transformers.Trainer(
            network, arguments, collate, list(range(200)), callbacks=callbacks
        ).train()
    assert orders[0] != orders[1]


def test_a_trainer_that_runs_out_of_epochs_is_noticed_and_its_model_loads(cluster, model, tmp_path):
    cluster.start()
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16
    arguments = transformers.TrainingArguments(str(tmp_path / "trainer"), save_strategy="no")
    parts = {"processing_class": tiny.tokenizer(), "callbacks": [FleetCallback(cluster.join)]}
    transformers.Trainer(network, arguments, None, rows, rows, **parts).train()
    status = cluster.status()
    assert status["stranded"] and "more epochs" in status["warnings"][0]
    results.export_run(cluster.directory, out := tmp_path / "out")
    assert transformers.pipeline("text-generation", str(out))("a", max_new_tokens=1)


@pytest.mark.long
def test_a_task_class_with_two_streams(cluster, tmp_path):
    cluster.recipe = EXAMPLES / "two_streams/recipe.yaml"
    assert "--trust-remote-code" in refusal(*SKERRY, "check", cluster.recipe)
    cluster.start("--wait-for=2")
    trust = "--trust-remote-code"
    for learner in (
        cluster.learner("a", trust),
        cluster.learner("b", trust, "--shard=fsdp", ranks=2),
    ):
        learner.succeeds()
    held_out = cluster.status()["held_out"]
    assert held_out["loss"] < 0.5 * held_out["base_loss"]
    call(*SKERRY, "export", cluster.directory.path, "--out", tmp_path / "out", trust)
    scored = json.loads(call(*SKERRY, "eval", tmp_path / "out", "--json", trust))
    assert scored["loss"] == pytest.approx(held_out["loss"], rel=1e-3)


def test_a_trainer_that_is_interrupted_and_started_again_leaves_no_ghost(cluster, model, tmp_path):
    cluster.start(train={"max_tokens": 960})
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 400

    class Interrupter(transformers.TrainerCallback):
        def on_step_end(self, _arguments, state, *_, **__):
            if state.global_step == 5:
                raise KeyboardInterrupt

    def train(*more):
        arguments = transformers.TrainingArguments(str(tmp_path / "out"), save_strategy="no")
        callbacks = [FleetCallback(cluster.join), *more]
        transformers.Trainer(network, arguments, None, rows, callbacks=callbacks).train()

    with pytest.raises(KeyboardInterrupt):
        train(Interrupter())
    train()
    assert cluster.events("leave")[0]["cause"] == "left" and cluster.events("finish")
