"""`skerry plan`, against real runs."""

import json
import shutil

import pytest
import torch
import transformers

from skerry.cli.launch.quote import Quote
from skerry.cli.plan import summary
from skerry.cli.plan.forecast import Setting, forecast, parse_rate
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.deploy.pricing.gpus import parse_machines
from skerry.learner.artifacts.base import Base
from skerry.learner.device.parallel import Replicated
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize
from skerry.learner.tasks.language import models
from skerry.learner.tasks.language.objective import CausalLM
from testbed import tiny
from testbed.harness import SKERRY, call, refusal
from testbed.toy import Toy


@pytest.mark.parametrize("text", ["100Mbit", "100 Mbit/s", "100mbps", "0.1Gb", "12.5MB/s", "100M"])
def test_rates_as_people_write_them(text):
    assert parse_rate(text, "--bandwidth") == 12.5e6


@pytest.mark.parametrize("text", ["100", "fast", "0Mbit", "-1Gbit", ""])
def test_a_rate_needs_a_size_and_a_unit(text):
    with pytest.raises(SkerryError, match="such as 100Mbit"):
        parse_rate(text, "--bandwidth")


def test_bytes_and_disk_match_a_real_run(cluster, toy):
    sections = {"train": {"max_rounds": 80}, "snapshots": {"every_rounds": 16, "keep_older": 2}}
    sync = {"interval_steps": 8, "quorum": "all", "codec": "int4"}
    cluster.start("--wait-for=2", sync=sync, **sections)
    for learner in [toy(name, model=Toy(400_000)) for name in "ab"]:
        learner.finish()
    flags = "--parameters=400015", "--step-seconds=0.02", "--bandwidth=1Gbit", "--json"
    planned = json.loads(call(*SKERRY, "plan", cluster.recipe, *flags))
    assert 0.8 < sum(cluster.status()["bytes"].values()) / planned["total_bytes"] <= 1
    used = sum(path.stat().st_size for path in cluster.directory.path.rglob("*") if path.is_file())
    assert 0.6 < used / planned["head_disk_bytes"] <= 1
    assert "--parameters" in refusal(*SKERRY, "plan", cluster.recipe)


def test_a_large_model_is_planned_from_its_config(cluster, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "large", ignore=shutil.ignore_patterns("*.safe*"))
    transformers.LlamaConfig().save_pretrained(folder)
    cluster.write_recipe(**tiny.sections(tmp_path, folder, rows=640, tuning={"method": "full"}))
    flags = "--nproc=8", "--head-cores=16", "--set=train.batch_size=8", "--json"
    planned = json.loads(call(*SKERRY, "plan", cluster.recipe, *flags))
    assert planned["trainable_params"] == 6_738_415_616
    assert planned["gpu_state_bytes"] == 20 * 6_738_415_616 // 8
    assert (planned["steps_per_learner"], planned["limited_by"]) == (40, "the learners' links")
    assert planned["codec"] == "ternary"
    assert planned["shortest_interval_steps"] == pytest.approx(
        0.17 * 6.738e9 / (0.7 * 12.5e6), abs=1
    )


def test_lora_on_8b_fits_an_l4_and_flash_attention_is_planned_without_a_gpu(tmp_path):
    shape = {"vocab_size": 128_256, "intermediate_size": 14336, "num_key_value_heads": 8}
    transformers.LlamaConfig(**shape).save_pretrained(tmp_path)
    model = {"name": str(tmp_path), "attn_implementation": "flash_attention_2"}
    for train, fits in (({}, True), ({"gradient_checkpointing": False}, False)):
        recipe = Recipe(model=model, data={"path": "rows"}, train=train)
        size = summary.model_size(recipe, False)
        assert Quote(recipe, size, None, None).fits(parse_machines("aws:1xl4")) == fits
        text = summary.describe(forecast(recipe, size, None, Setting(2)), Setting(2))
        assert ("to do without checkpointing" in text) == fits


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(tmp_path, method):
    shape = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    transformers.LlamaConfig(vocab_size=512, num_hidden_layers=3, **shape).save_pretrained(tmp_path)
    recipe = Recipe(
        model={"name": str(tmp_path), "dtype": "float32"},
        data={"path": "rows", "max_length": 128},
        tuning={"method": method},
    )
    base, kept = Base.find(str(tmp_path), None, False), {}
    model = models.tune(models.from_config(recipe, base), recipe, base)
    task = CausalLM(model, torch.device("cpu"), torch.float32)
    task.choose_fast_paths(Replicated(model, Ranks()), "auto", 128)

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        task.loss([task.filler(128)])
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    assert 0.5 < sum(kept.values()) / summary.model_size(recipe, False).row_bytes <= 1


def test_a_large_fleet_is_limited_by_the_head():
    recipe = Recipe(task="custom", train={"max_rounds": 400})
    found = forecast(recipe, ModelSize(10**9), None, Setting(128, link=1e9, head_link=1e8))
    assert found.limited_by == "the head's link" and found.interval_steps > 680


def test_plan_names_what_is_chosen_and_warns_of_a_fleet_that_is_too_large():
    recipe = Recipe(model={"name": "m"}, data={"path": "d"}, train={"total_batch_size": 64})
    size = ModelSize(40 * 10**6, tokens_per_row=1024)
    fitting, large = (Setting(count, step_seconds=0.8, head_cores=16) for count in (8, 64))
    found = forecast(recipe, size, 25_600, fitting)
    assert (found.interval_steps, found.codec, found.merge) == (8, "ternary", "isotropic")
    assert not found.warnings and "in ternary" in summary.describe(found, fitting)
    assert (found.total_batch_size, found.steps_per_learner) == (64, 400)
    assert "64 learners are too many" in summary.describe(
        forecast(recipe, size, 25_600, large), large
    )


@pytest.mark.parametrize("parameters", [500e6, 7e9])
@pytest.mark.parametrize("learners", [2, 128, 4096])
def test_the_head_needs_12_bytes_a_parameter_and_4_gb_at_any_fleet_size(parameters, learners):
    recipe = Recipe(task="custom", train={"max_tokens": 1})
    planned = forecast(recipe, ModelSize(int(parameters)), None, Setting(learners))
    assert 0 < planned.head_memory_bytes - 12 * parameters < 4e9
