"""A user's trainer as a full member of a fleet: its rows, its rates, and its end."""

from collections import Counter
from pathlib import Path

import datasets
import pytest
import safetensors.torch
import torch
import transformers
import trl

from skerry.cli.local import results
from skerry.learner import FleetCallback
from skerry.learner.core.rows import RowOrder
from testbed.harness import wait_for

QUIET = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}


class Rates(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_optimizer_step(self, *_, optimizer, **__):
        self.seen.append(optimizer.param_groups[0]["lr"])


def trainer_of(cluster, model, rows, seen, *callbacks, kind=transformers.Trainer, **settings):
    def collate(batch):
        seen.append([row if isinstance(row, int) else row["input_ids"] for row in batch])
        return dict.fromkeys(("input_ids", "labels"), torch.tensor(seen[-1])[:, None].repeat(1, 3))

    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    arguments = transformers.TrainingArguments(str(cluster.folder / "out"), **QUIET | settings)
    return kind(
        network, arguments, collate, rows, callbacks=[FleetCallback(cluster.join), *callbacks]
    )


def test_an_epoch_is_exact_through_an_interruption_and_the_schedule_spans_it(cluster, model):
    cluster.start(train={"epochs": 2, "batch_size": 500, "lr": 1e-3})
    seen, rates, rows = [], Rates(), list(range(101))
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}

    class Interrupter(transformers.TrainerCallback):
        def on_step_end(self, _arguments, state, *_, **__):
            if state.global_step == 12:
                wait_for(lambda: cluster.status()["global_step"])
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trainer_of(cluster, model, rows, seen, Interrupter(), **settings).train()
    wait_for(lambda: cluster.events("leave"))
    merged = cluster.status()["rows"]["merged"]
    trained = [row for batch in seen for row in batch][:merged]
    assert trained == RowOrder(101, 0).indexes(((0, merged),))
    trainer_of(cluster, model, rows, seen := [], rates, num_train_epochs=9, **settings).train()
    assert Counter(trained + [row for batch in seen for row in batch]) == dict.fromkeys(rows, 2)
    assert cluster.status()["state"] == "finished" and max(map(len, seen)) == 2
    # The script's linear decay, from the recipe's rate, at the middle of each step of six rows.
    wanted = [1e-3 * (1 - (start + 3) / 202) for start in range(merged, 196, 6)]
    assert rates.seen[8 : len(wanted)] == pytest.approx(wanted[8:], abs=2e-5)
    assert rates.seen[0] < wanted[0] / 4, "a joiner's rate ramps up"


@pytest.mark.parametrize("budget", [{"epochs": 1}, {"max_tokens": 10**9}])
def test_grpo_trainers_train_other_prompts_than_each_other(cluster, model, budget):
    cluster.start(train=budget)
    asked = []

    def reward(number, **_):
        asked[-1] += number
        return torch.rand(len(number)).tolist()

    rows = datasets.Dataset.from_list([{"prompt": f"{n}?", "number": n} for n in range(99)])
    settings = {"num_generations": 2, "max_completion_length": 2, "num_iterations": 2}
    for _ in range(2):
        asked.append([])
        arguments = trl.GRPOConfig(str(cluster.folder), max_steps=4, **settings, **QUIET)
        callbacks = [FleetCallback(cluster.join)]
        trl.GRPOTrainer(str(model), reward, arguments, rows, callbacks=callbacks).train()
    first, second = asked
    assert first != second and len(first) == 16 and first[::2] == first[1::2]
    if "epochs" in budget:
        assert (first + second)[::2] == RowOrder(99, 0).indexes(((0, 16),))
        assert cluster.status()["rows"]["merged"] == 16


def test_a_stream_is_shuffled_anew_at_each_start_and_the_status_warns_of_it(cluster, model):
    cluster.start(tuning={"rank": 4})
    rows = datasets.Dataset.from_dict({"input_ids": list(range(200))}).to_iterable_dataset()
    starts = [[], []]
    for seen in starts:
        trainer_of(cluster, model, rows.shuffle(42, buffer_size=50), seen, max_steps=2).train()
    notes = " ".join(cluster.status()["notes"])
    assert starts[0] != starts[1] and "streaming data" in notes and "tuning.rank" in notes


def test_a_resumed_trainer_starts_the_run_from_its_checkpoint(cluster, model):
    settings = {"max_steps": 8, "learning_rate": 0.05, "save_strategy": "steps", "save_steps": 4}
    cluster.start(train={"epochs": 1})
    alone = trainer_of(cluster, model, list(range(40)), [], **settings)
    alone.remove_callback(FleetCallback)
    alone.train()
    checkpoint, rates = cluster.folder / "out/checkpoint-4", Rates()
    settings |= {"save_strategy": "no"}
    trainer_of(cluster, model, list(range(32)), [], rates, **settings).train(str(checkpoint))
    assert rates.seen == pytest.approx([0.025 * (7 - 2 * step) / 8 for step in range(4)])
    stored = safetensors.torch.load_file(checkpoint / "model.safetensors")
    for name, tensor in results.load_trained(cluster.directory, 0).tensors.items():
        torch.testing.assert_close(tensor, stored[name])
    assert "resume_from_checkpoint" in cluster.status()["notes"][0]


class Layered(torch.nn.Sequential):
    """Saves as sentence-transformers does: a folder for each module, under its own names."""

    def forward(self, input_ids, labels):
        return {"loss": super().forward(input_ids.float()).square().mean()}

    def save_pretrained(self, folder):
        for number, module in enumerate(self):
            (Path(folder) / str(number)).mkdir()
            safetensors.torch.save_model(module, f"{folder}/{number}/model.safetensors")
        (Path(folder) / "modules.json").write_text("[]")


def test_a_model_of_another_library_is_exported_as_its_trainer_saves_it(cluster, model, tmp_path):
    class Saving(transformers.Trainer):
        def __init__(self, _network, *more, **named):
            layers = Layered(torch.nn.LayerNorm(3), torch.nn.LayerNorm(3), torch.nn.Linear(3, 1))
            layers[2].bias.requires_grad_(False)
            super().__init__(layers, *more, **named)

        def _save(self, output_dir, state_dict=None):
            self.model.save_pretrained(output_dir)

    cluster.start(train={"epochs": 1})
    trainer = trainer_of(cluster, model, list(range(64)), [], kind=Saving, learning_rate=0.1)
    trainer.train()
    results.export_run(cluster.directory, out := tmp_path / "export")
    assert (out / "modules.json").exists()
    for number, module in enumerate(trainer.model):
        saved = safetensors.torch.load_file(out / f"{number}/model.safetensors")
        torch.testing.assert_close(saved, dict(module.state_dict()), atol=2e-3, rtol=0)
