"""A checkpoint trains as what it is or is refused, and its export stops where answers end."""

import dataclasses
import json
import os
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from skerry.cli.local import results
from skerry.common.config import cache
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.learner.artifacts.base import Base
from skerry.learner.artifacts.trained import ExportOptions
from skerry.learner.tasks import fused
from skerry.learner.tasks.language import models
from skerry.learner.tasks.language.task import LanguageTask
from skerry.learner.training.baseline import Baseline
from skerry.learner.training.job import train_alone
from testbed import tiny
from tests.support import only

ROWS = [{"prompt": f"{n}?", "completion": "Yes."} for n in range(16)]
MARKERS = "<|im_start|>", "<|im_end|>"


@pytest.fixture
def task_of(inputs, tmp_path):
    def make(folder, rows=ROWS, model=(), data=(), **sections):
        tiny.write_jsonl(tmp_path / "a.jsonl", rows)
        sections["model"] = {"name": str(folder), **dict(model)}
        return inputs("a.jsonl", sections, **dict(data))

    return make


def base_model(folder, specials=(), template=None, tied=True, spare=0):
    """It ends a document with </s>."""
    tokenizer = tiny.tokenizer(specials, template, eos="</s>")
    sizes = tiny.SMALL | {"vocab_size": len(tokenizer) + spare, "tie_word_embeddings": tied}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, bos_token_id=None, eos_token_id=len(tokenizer) - 1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def trained(task, tmp_path):
    train_alone(task.recipe, directory := RunDir(tmp_path / "run"), False)
    return directory


@pytest.mark.parametrize(
    ("method", "base"),
    [
        ("lora", {}),
        ("lora", {"tied": False, "spare": 8}),
        ("lora", {"specials": MARKERS, "template": tiny.CHATML}),
        ("full", {}),
    ],
)
def test_a_base_model_tuned_with_chatml_stops(task_of, tmp_path, method, base):
    task = task_of(
        base_model(tmp_path / "base", **base),
        model={"add_tokens": "<tool>"},
        data={"chat_template": "auto" if "template" in base else "chatml", "holdout_rows": 2},
        tuning={"method": method},
        train={"lr": 0.01, "epochs": 40, "batch_size": 7},
    )
    assert (
        set(task.data.base.vocabulary.markers) == set(MARKERS)
        and task.data.base.vocabulary.stops == MARKERS[1:]
    )
    directory = trained(task, tmp_path)
    for merge in {True, method == "full"}:
        results.export_run(directory, out := tmp_path / f"out-{merge}", ExportOptions(merge))
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        kind = transformers.AutoModelForCausalLM if merge else peft.AutoPeftModelForCausalLM
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": "3?"}], add_generation_prompt=True, return_tensors="pt"
        )
        answer = kind.from_pretrained(out).generate(**asked, max_new_tokens=20)
        text = tokenizer.decode(answer[0, asked["input_ids"].shape[1] :])
        assert text == "Yes.<|im_end|>" + "</s>" * (not merge)
        assert tokenizer.eos_token == "<|im_end|>" and len(tokenizer.tokenize("<tool>")) == 1
        loss = results.score(directory.path, results.Scoring()).loss
        assert results.score(out, results.Scoring()).loss == pytest.approx(loss, abs=1e-4)


def test_a_chat_model_and_plain_text_get_no_new_tokens(task_of, model, tmp_path):
    assert not task_of(model, data={"chat_template": "chatml"}).data.base.vocabulary.markers
    base = base_model(tmp_path / "base", MARKERS, tiny.CHATML)
    chosen = task_of(base, [{"text": "a"}]).data.base.vocabulary
    assert not chosen.markers and chosen.stops == ("</s>",)


@pytest.mark.parametrize("saved", [[], ["lm_head"], ["embed_tokens"]])
@pytest.mark.parametrize("tied", [True, False])
def test_trained_rows_are_computed_as_peft_does(task_of, tmp_path, tied, saved):
    base, tuning = base_model(tmp_path / "base", tied=tied), {"modules_to_save": saved}
    task, found = task_of(base, data={"chat_template": "chatml"}, tuning=tuning), []
    for is_fused in (False, True):
        net = models.tune(
            models.load(task.recipe, task.data.base, "auto"), task.recipe, task.data.base
        )
        if is_fused:
            fused.fuse_adapters(net)
        ids = torch.tensor([only(task.data.all_rows())[0].input_ids])
        net(input_ids=ids, labels=ids).loss.backward()
        found.append({name: it.grad for name, it in net.named_parameters() if it.requires_grad})
    assert any("tokens" in name for name in found[0]) or (tied and saved)
    torch.testing.assert_close(*found)


def rewritten(folder, change):
    path = folder / "model.safetensors"
    weights = {name: it.clone() for name, it in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(weights), path, {"format": "pt"})


def configured(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


DAMAGE = {
    "lacks 2. of its weights.*It has _orig_mod": lambda it: rewritten(
        it, lambda weights: {f"_orig_mod.{name}": it for name, it in weights.items()}
    ),
    "lacks 1 of its weights": lambda it: rewritten(
        it, lambda weights: dict([*weights.items()][:-1])
    ),
    "has another shape": lambda it: configured(it, intermediate_size=10),
    "another model's tokenizer": lambda it: configured(it, vocab_size=100),
    "Git LFS": lambda it: (it / "model.safetensors").write_text("version https://git-lfs.github"),
    "adapter beside": lambda it: (it / "adapter_config.json").write_text("{}"),
    "quantized with gptq": lambda it: configured(it, quantization_config={"quant_method": "gptq"}),
    "an encoder-decoder": lambda it: transformers.T5Config().save_pretrained(it),
    "not a causal": lambda it: transformers.BertConfig(
        architectures=["BertForMaskedLM"]
    ).save_pretrained(it),
    "no folder .*base. Did you mean bsae": lambda it: it.rename(it.with_name("bsae")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_check_and_run_refuse_a_checkpoint_alike(task_of, model, tmp_path, message):
    folder = shutil.copytree(model, tmp_path / "base")
    recipe = task_of(folder).recipe
    DAMAGE[message](folder)
    with pytest.raises(SkerryError, match=message):
        train_alone(recipe, RunDir(tmp_path / "run"), False)
    with pytest.raises(SkerryError, match=message):
        task_of(folder).survey(0)


def test_check_knows_the_targets_and_the_length(task_of, model):
    with pytest.raises(SkerryError, match="no module c_attn"):
        task_of(model, tuning={"targets": ["c_attn"]}).survey(0)
    task = task_of(model, tuning={"targets": "all-linear"})
    assert task.size() == task_of(model).size()
    assert "lowered from 2,048 to 256, the model's max_position" in task.survey(0).facts["notes"][0]
    with pytest.raises(SkerryError, match="no such folder, and the Hub is out of reach"):
        task_of("models/lama").survey(0)


def test_a_quantized_checkpoint_trains_as_qlora(task_of, tmp_path):
    folder = base_model(tmp_path / "base")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    net = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    net.save_pretrained(small := shutil.copytree(folder, tmp_path / "small"))
    with pytest.raises(SkerryError, match="is quantized, and trains only with"):
        task_of(small, tuning={"method": "full"}).survey(0)
    directory = trained(task_of(small, data={"holdout_rows": 2}, train={"lr": 0.02}), tmp_path)
    results.export_run(directory, tmp_path / "out", ExportOptions(merge=True))
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    before, after = (
        results.score(tmp_path / "out", results.Scoring(before_training=it)) for it in (True, False)
    )
    assert after.loss < before.loss


PICKY = tiny.CHATML + "{% if messages[0].content == 'bad' %}{{ raise_exception('No.') }}{% endif %}"
BAD = {"prompt": "bad", "completion": "Yes."}


def test_many_unfit_rows_are_refused_before_the_run(task_of, tmp_path):
    base = base_model(tmp_path / "base", MARKERS, PICKY)
    with pytest.raises(SkerryError, match=r"6 of 18 rows .*a.jsonl, line 1: the chat template"):
        task_of(base, [BAD] * 6 + ROWS[:12]).training_rows().require_few_unfit()


def test_an_unfit_row_and_a_huge_one_cost_a_run_nothing(cluster, tmp_path):
    huge = {"prompt": "Go on.", "completion": "word " * 4_000_000}
    rows = tiny.write_jsonl(tmp_path / "a.jsonl", [*ROWS, BAD, huge])
    base = base_model(tmp_path / "base", MARKERS, PICKY)
    data = {"path": str(rows), "max_length": 64}
    cluster.start(model={"name": str(base)}, data=data, train={"batch_size": 2})
    cluster.learner("a").succeeds()
    status = cluster.status()
    assert status["state"] == "finished" and status["dropped_rows"] == 1
    assert "`skerry check` names them" in status["warnings"][-1]
    assert "embeddings train" in "".join(status["notes"])
    assert "a.jsonl, line 17 is dropped" in (tmp_path / "a.log").read_text()
    assert status["learners"][0]["peak_memory_bytes"] < 1.5e9


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adamw_8bit"])
def test_a_stopped_baseline_resumes_to_the_same_bits(
    task_of, model, tmp_path, monkeypatch, optimizer
):
    train = {"batch_size": 2, "lr": 0.01, "optimizer": optimizer}
    recipe = task_of(
        model,
        train=train,
        tuning={"dropout": 0.1, "rank": 64},  # 8 bits are only for tensors of 4,096 values.
        sync={"interval_steps": 4},
        snapshots={"every_rounds": 3},
    ).recipe
    whole, cut, step = RunDir(tmp_path / "whole"), RunDir(tmp_path / "cut"), Baseline.step
    train_alone(recipe, whole, False)

    def dying(baseline, *counts):
        assert baseline.steps != 4
        step(baseline, *counts)

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(Baseline, "step", dying)
        train_alone(recipe, cut, False)
    assert [it.name for it in cut.path.glob("checkpoints/*")] == ["3"]
    steps = []
    monkeypatch.setattr(Baseline, "step", lambda *it: steps.append(it[0].steps) or step(*it))
    train_alone(recipe, cut, False)
    assert (
        steps[0] == 3 and cut.baseline_weights.read_bytes() == whole.baseline_weights.read_bytes()
    )


def test_a_project_that_has_moved_is_exported(task_of, model, tmp_path):
    task = task_of(shutil.copytree(model, tmp_path / "project/model"))
    trained(task, tmp_path / "project")
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    results.export_run(RunDir(moved / "run"), tmp_path / "out", ExportOptions(merge=True))
    assert (tmp_path / "out/model.safetensors").exists()


def test_an_export_is_scored_on_the_revision_that_it_was_trained_on(
    task_of, model, tmp_path, monkeypatch
):
    def prepare(*arguments, real=LanguageTask.prepare):
        return dataclasses.replace(real(*arguments), model_revision="a" * 40)

    monkeypatch.setattr(LanguageTask, "prepare", prepare)
    results.export_run(
        trained(task_of(model, data={"holdout_rows": 2}), tmp_path), tmp_path / "out"
    )
    asked, find = set(), Base.find
    monkeypatch.setattr(Base, "find", lambda *it: asked.add(it[1]) or find(*it))
    results.score(tmp_path / "out", results.Scoring())
    assert asked == {"a" * 40}


def test_the_cache_forgets_what_no_run_has_used(task_of, model, tmp_path):
    for text in ("old", "new"):
        task_of(model, [{"text": text}]).data.all_rows()
    for path in (tmp_path / "cache").rglob("*"):
        os.utime(path, (0, 0))
    task_of(model, [{"text": "new"}]).data.all_rows()
    assert cache.prune() > 0 and len(list(tmp_path.glob("cache/rows/*"))) == 1
