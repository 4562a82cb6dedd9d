"""`task: grpo`, against TRL's own trainer and in a fleet."""

import json
from types import SimpleNamespace

import datasets
import pytest
import torch
import transformers
import trl
import yaml

from skerry.cli.local import results
from skerry.common.config.run_dir import RunDir
from skerry.learner.core.rows import RowOrder
from skerry.learner.weights import fragments
from testbed import tiny
from testbed.harness import SKERRY, call, wait_for
from tests.support import ranked

pytestmark = pytest.mark.process

REWARDS = """
def letters(completions, answer=None, **_):
    if answer and answer[0] == "bad": raise ValueError("a bad row")
    texts = [said if isinstance(said, str) else said[0]["content"] for said in completions]
    return [sum(letter.isascii() and letter.isalpha() for letter in text) / 6 for text in texts]

def early(completion_ids, **_):
    return [ids[0] / 100 for ids in completion_ids]
"""
TRUST = "--trust-remote-code"


@pytest.fixture
def recipe(tmp_path, model):
    def write(rows, **sections):
        (tmp_path / "rewards.py").write_text(REWARDS)
        data = {"path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows).name}
        document = {"task": "grpo", "model": {"name": str(model)}, "data": data}
        document["rewards"] = ["rewards.py:letters", {"name": "rewards.py:early", "weight": 0.1}]
        document["grpo"] = {"generations": 4, "max_new_tokens": 6} | sections.pop("grpo", {})
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(document | sections))
        return tmp_path / "recipe.yaml"

    return write


def prompts(count):
    return [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.sums(count)]


class Steps(transformers.TrainerCallback):
    """Seeds each step's sampling, and notes its gradient."""

    def __init__(self):
        self.gradients = []

    def on_step_begin(self, _args, state, *_, **__):
        torch.manual_seed(state.global_step)

    def on_pre_optimizer_step(self, *_, model, **__):
        trained = (weight for weight in model.parameters() if weight.requires_grad)
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in trained]))


def train_alone(job, folder):
    baseline = job.baseline(RunDir(folder / "alone"), ranked.Recording)
    job.train(baseline)
    baseline.close()
    return baseline


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("lora", {}),
        ("lora", {"beta": 0.5, "loss_type": "grpo", "num_iterations": 2}),
        ("full", {"beta": 0.5, "temperature": 0.7}),
    ],
)
def test_the_losses_and_gradients_are_the_stock_trainers(recipe, model, tmp_path, method, options):
    rows, updates = prompts(9), options.get("num_iterations", 1)
    train = {"lr": 0.01, "total_batch_size": 3, "micro_batch_size": 4, "warmup": 0}
    sections = {"train": train | {"schedule": "constant"}, "tuning": {"method": method}}
    job = ranked.load(recipe(rows, grpo=options, **sections), trust=True)
    start = {
        name: it.detach().clone() for name, it in fragments.trainable(job.objective.model).items()
    }
    job.prepared.trainer.add_callback(ours := Steps())
    losses = train_alone(job, tmp_path).losses

    exec(REWARDS, functions := {})
    settings = {"num_generations": 4, "max_completion_length": 6, "reward_weights": [1, 0.1]}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    settings |= {"learning_rate": 0.01, "lr_scheduler_type": "constant", "shuffle_dataset": False}
    settings |= {"max_steps": 3 * updates, "logging_steps": updates, "save_strategy": "no"}
    stock = trl.GRPOTrainer(
        str(model),
        [functions["letters"], functions["early"]],
        trl.GRPOConfig(str(tmp_path / "trl"), bf16=False, use_cpu=True, **settings, **options),
        datasets.Dataset.from_list([rows[index] for index in RowOrder(9, 0).indexes(((0, 9),))]),
        callbacks=[theirs := Steps()],
        peft_config=job.placed.model.peft_config["default"] if method == "lora" else None,
    )
    for name, weight in fragments.trainable(stock.model).items():
        weight.data.copy_(start[name])
    stock.train()
    expected = [entry["loss"] for entry in stock.state.log_history if "loss" in entry]
    assert losses == pytest.approx(expected, abs=1e-4) and len(ours.gradients) == 3 * updates
    for found, wanted in zip(ours.gradients, theirs.gradients, strict=True):
        assert 0 < (found - wanted).norm() + 1e-9 < 1e-2 * wanted.norm()


def test_a_short_step_and_dropped_rows_keep_one_update_to_a_step(recipe, tmp_path):
    rows = prompts(8)
    rows[RowOrder(8, 0).index(3)] = {"prompt": "long " * 99}
    train = {"total_batch_size": 3, "micro_batch_size": 4, "epochs": 2}
    job = ranked.load(recipe(rows, train=train), trust=True)
    job.prepared.trainer.add_callback(steps := Steps())
    assert train_alone(job, tmp_path).steps == len(steps.gradients) == 6


def test_vllm_has_the_weights_of_each_step(recipe, tmp_path):
    """A stand-in for TRL's `VLLMGeneration`, which holds a copy of the weights as vLLM does."""
    options = {"vllm_importance_sampling_correction": False}
    job = ranked.load(recipe(prompts(4), grpo=options, train={"total_batch_size": 1}), trust=True)
    trainer, copies, is_fresh = job.prepared.trainer, [], []
    weights = list(fragments.trainable(job.objective.model).values())

    def generate(prompts, **_):
        is_fresh.append(all(map(torch.equal, copies[-1], weights)))
        ids = [[65 + place, 258] for place in range(len(prompts))]
        return prompts, ids, [[[-1.0], [-1.0]]] * len(ids), None, None

    def sync_weights():
        copies.append([weight.detach().clone() for weight in weights])

    class Merging(ranked.Recording):
        def step(self, tokens, loss=None):
            sync_weights()  # As a measurement does, before the merge that follows.
            trainer._last_loaded_step = trainer.state.global_step
            weights[0].data.add_(0.1)
            super().step(tokens, loss)

    trainer.use_vllm, trainer._last_loaded_step = True, -1
    trainer.vllm_generation = SimpleNamespace(generate=generate, sync_weights=sync_weights)
    job.train(baseline := job.baseline(RunDir(tmp_path / "alone"), Merging))
    baseline.close()
    assert is_fresh == [True] * 4
    assert trainer.args.vllm_importance_sampling_mode == "token_truncate"


def test_a_fleet_learns_through_a_kill_and_a_reward_that_fails(recipe, cluster, tmp_path):
    rows = [row | {"answer": "bad" if at % 50 == 7 else ""} for at, row in enumerate(prompts(400))]
    recipe(rows, train={"lr": 0.01, "total_batch_size": 6}, sync={"lease_seconds": 10})
    cluster.start("--wait-for=2")
    victim, survivor = cluster.learner("a", TRUST), cluster.learner("b", TRUST, ranks=2)
    wait_for(lambda: cluster.state_of("a").get("merged_steps", 0) > 3, 200)
    assert cluster.status()["total_batch_size"] == 6
    victim.kill()
    survivor.succeeds()
    status = cluster.status()
    held_out = status["held_out"]
    assert status["rows"]["merged"] == status["rows"]["total"] == 380
    assert held_out["loss"] is None and held_out["goal"]["figure"] == "reward"
    assert held_out["figures"]["letters"] > held_out["base_figures"]["letters"] + 0.3
    assert status["figures"].keys() >= {"reward", "letters", "early", "truncated", "no_variance"}
    assert status["completions"][0]["rewards"].keys() == {"letters", "early"}
    assert 5 <= status["failed_groups"] <= 10 and "reward has failed" in str(status["warnings"])
    assert "ValueError: a bad row (rewards.py, line 3)" in survivor.log.read_text()

    results.export_run(cluster.directory, out := tmp_path / "out", moment="best")
    scored = results.score(out, results.Scoring(max_rows=19, trust_remote_code=True))
    assert scored.figures == pytest.approx(held_out["best_figures"])
    run, page = cluster.directory.path, tmp_path / "both.html"
    call(*SKERRY, "report", run, run, "--out", page)
    assert page.read_text().count(f"{held_out['figures']['letters']:.4f}") >= 2
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 16
