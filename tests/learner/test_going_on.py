"""Mixes of data, earlier adapters, the tuning options, and answers."""

import contextlib
import io
import json
from collections import Counter

import peft
import pytest
import torch
import transformers
import yaml

from skerry.cli.local import generate, results
from skerry.cli.plan import forecast, summary
from skerry.common.config.recipe_file import load_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.learner.artifacts.trained import ExportOptions
from skerry.learner.training.job import train_alone
from skerry.learner.weights import fragments
from testbed import tiny
from tests.support import ranked


@pytest.fixture
def recipe(tmp_path, model):
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(tiny.sections(tmp_path, model)))
    return path


def exported(recipe, name, *flags, merge=False):
    directory = RunDir(recipe.with_name(f"{name}-run"))
    train_alone(load_recipe(recipe, flags), directory, False)
    results.export_run(directory, recipe.with_name(name), ExportOptions(merge))
    return recipe.with_name(name)


def loss(target, before=False):
    return results.score(target, results.Scoring(before_training=before)).loss


def test_a_mix_gives_each_source_its_share_and_its_own_loss(tmp_path, model):
    tiny.write_jsonl(tmp_path / "sums.jsonl", tiny.sums(34))
    (tmp_path / "words.csv").write_text("q,a\n" + "".join(f"{n}?,word {n}\n" for n in range(14)))
    mix = [
        {"path": "sums.jsonl", "weight": 1},
        {"path": "words.csv", "weight": 3, "columns": {"prompt": "q", "completion": "a"}},
    ]
    sections = {"model": {"name": str(model)}, "data": {"mix": mix, "holdout_rows": 4}}
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(sections))
    job = ranked.load(recipe)
    seen = Counter(job.dataset.place(it) for it in range(3 * len(job.dataset)))
    assert len(job.dataset) == 40 and len(seen) == 40
    assert {(source, count) for (source, _), count in seen.items()} == {(0, 1), (1, 9)}
    assert "word" in job.task.data.tokenizer.decode(job.dataset.example(39, 0).input_ids)
    found = job.measure(8)
    low, high = sorted(found.figures.values())
    assert found.figures.keys() == {"loss of sums.jsonl", "loss of words.csv"}
    assert low < found.loss < high


def test_a_run_goes_on_from_an_adapter_and_the_result_holds_both(recipe, capsys):
    first = exported(recipe, "first", "tuning.rank=3", "tuning.targets=[v_proj, up_proj]")
    second = exported(recipe, "second", f"model.adapter={first}")
    assert loss(second, before=True) == pytest.approx(loss(first), rel=1e-5)
    assert loss(second) < loss(first) < loss(first, before=True)
    config = peft.AutoPeftModelForCausalLM.from_pretrained(second).peft_config["default"]
    assert config.r == 3 and len(config.target_modules) == 2
    how = generate.Asking(True, max_new_tokens=12, as_json=True)
    for target in (first, second):
        generate.generate(target, ["1 + 1?"], how)
    untrained = {json.loads(it)["base_answer"] for it in capsys.readouterr().out.splitlines()[-2:]}
    assert len(untrained) == 1
    with pytest.raises(SkerryError, match="merge it first"):
        load_recipe(recipe, [f"model.adapter={first}", "tuning.method=full"])


def test_another_trainers_adapter_is_taken_but_not_on_another_base(recipe, model, tmp_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(network, config)).save_pretrained(tmp_path / "theirs")
    flag, ids = f"model.adapter={tmp_path / 'theirs'}", torch.arange(9)[None]
    found = ranked.load(recipe, flag).placed.model(input_ids=ids).logits
    torch.testing.assert_close(found, tuned(input_ids=ids).logits)
    other = tiny.write_model(tmp_path / "other", tied=False)
    with pytest.raises(SkerryError, match="made for another base"):
        ranked.load(recipe, flag, f"model.name={other}")


BOTH_ENDS = {"modules_to_save": ["embed_tokens", "lm_head"]}


def their_adapter(model, folder, rows=None, pickled=False, **options):
    """An adapter as another trainer saves it. With `rows`, it has a new token and that many."""
    network, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(model), tiny.tokenizer()
    if rows:
        tokenizer.add_tokens(["<row>", "</row>"] if rows > 259 else [], special_tokens=True)
        network.resize_token_embeddings(rows, mean_resizing=False)
    tuned = peft.get_peft_model(
        network, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options)
    )
    for weight in fragments.trainable(tuned).values():
        weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(folder, safe_serialization=not pickled)
    tokenizer.save_pretrained(folder)
    return tuned.eval()


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (260, BOTH_ENDS),
        (320, {"modules_to_save": ["lm_head"]}),
        (258, {}),
        (260, {"trainable_token_indices": [258, 259]}),
        pytest.param(260, {"target_modules": ["embed_tokens", "lm_head"]}, marks=pytest.mark.long),
        pytest.param(None, {"init_lora_weights": "pissa"}, marks=pytest.mark.long),
        pytest.param(None, {"init_lora_weights": "olora"}, marks=pytest.mark.long),
    ],
)
def test_what_peft_loads_goes_on_for_two_more_stages(recipe, model, tmp_path, rows, options):
    tuned, ids = their_adapter(model, tmp_path / "theirs", rows, **options), torch.arange(9)[None]
    flags = "train.lr=1e-9", "train.max_steps=1"
    second = exported(recipe, "second", f"model.adapter={tmp_path / 'theirs'}", *flags)
    third = exported(recipe, "third", f"model.adapter={second}", *flags, merge=True)
    found = transformers.AutoModelForCausalLM.from_pretrained(third)(ids).logits
    torch.testing.assert_close(found, tuned(input_ids=ids).logits, atol=1e-4, rtol=1e-3)
    tokenizers = (
        transformers.AutoTokenizer.from_pretrained(at) for at in (tmp_path / "theirs", third)
    )
    assert next(tokenizers).get_vocab() == next(tokenizers).get_vocab()


def test_an_adapter_that_cannot_go_on_is_refused_at_once_with_its_cure(recipe, model, tmp_path):
    their_adapter(model, tmp_path / "random", init_lora_weights="pissa_niter_2")
    with pytest.raises(SkerryError, match=r"pissa_niter_2.*plain LoRA"):
        ranked.load(recipe, f"model.adapter={tmp_path / 'random'}")
    their_adapter(model, tmp_path / "old", pickled=True)
    with pytest.raises(SkerryError, match=r"adapter_model\.bin") as refusal:
        ranked.load(recipe, flag := f"model.adapter={tmp_path / 'old'}")
    with contextlib.chdir(tmp_path / "old"):
        exec(str(refusal.value).split('"')[1], {})
    assert ranked.load(recipe, flag).placed.model.peft_config["default"].r == 2


@pytest.mark.parametrize("option", ["dora", "rslora"])
def test_an_adapters_options_reach_peft_and_the_merge(recipe, option):
    adapter = exported(recipe, "adapter", f"tuning.{option}=true")
    assert json.loads((adapter / "adapter_config.json").read_text())[f"use_{option}"]
    results.export_run(
        RunDir(recipe.with_name("adapter-run")),
        merged := recipe.with_name("merged"),
        ExportOptions(True),
    )
    assert loss(merged) == pytest.approx(loss(adapter), rel=1e-4)
    assert loss(adapter) < loss(adapter, before=True)


def test_8_bit_adamw_follows_adamw_and_is_planned_smaller(recipe):
    flags = "tuning.method=full", "train.optimizer=adamw_8bit"
    small, plain = ranked.train(recipe, *flags), ranked.train(recipe, flags[0])
    assert small["losses"] == pytest.approx(plain["losses"], rel=0.02)
    assert small["losses"] != plain["losses"]
    recipes = load_recipe(recipe, flags), load_recipe(recipe, flags[:1])
    size = summary.model_size(recipes[0], False)
    less, more = (forecast.gpu_state_bytes(it, size, 1, with_anchor=False) for it in recipes)
    assert more - less == 6 * size.trainable


def test_a_config_override_is_trained_and_exported_and_a_wrong_one_is_named(recipe):
    flag = "model.config={rope_theta: 50}"
    assert ranked.load(recipe, flag).measure(8).loss != ranked.load(recipe).measure(8).loss
    config = transformers.AutoConfig.from_pretrained(exported(recipe, "out", flag, merge=True))
    assert config.rope_parameters["rope_theta"] == 50
    with pytest.raises(SkerryError, match="rope_thetta"):
        ranked.load(recipe, "model.config={rope_thetta: 50}")


def test_generate_answers_as_transformers_does_and_chats(recipe, model, capsys, monkeypatch):
    out = exported(recipe, "out", "tuning.method=full", "train.epochs=6", "train.lr=0.02")
    turns, wanted = [{"role": "user", "content": "3 + 4?"}], {"prompt": "3 + 4?"}
    for name, folder in {"answer": out, "base_answer": model}.items():
        stock = transformers.pipeline("text-generation", str(folder))
        found = stock(turns, max_new_tokens=6, do_sample=False)[0]["generated_text"]
        wanted[name] = found[-1]["content"]
    assert wanted["answer"] == "It is "
    how = generate.Asking(True, max_new_tokens=6, as_json=True)
    for target in (out, recipe.with_name("out-run")):
        capsys.readouterr()
        generate.generate(target, ["3 + 4?"], how)
        assert json.loads(capsys.readouterr().out) == wanted
    monkeypatch.setattr("sys.stdin", io.StringIO("3 + 4?\n\nAnd then?\n"))
    generate.generate(out, [], how)
    assert json.loads((lines := capsys.readouterr().out.splitlines())[0]) == wanted
    assert len(lines) == 2
    job = ranked.load(recipe, "eval.prompts=['3 + 4?']", "eval.max_new_tokens=6")
    assert job.measure(1).answers == (wanted["base_answer"],)
