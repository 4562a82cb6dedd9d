"""Plain TRL scripts, which the recipe names, as fleets."""

import json
import shutil
import sys

import peft
import pytest
import transformers

from skerry.cli import api
from skerry.cli.local import generate, results
from skerry.common.errors import SkerryError
from testbed import tiny
from testbed.harness import SKERRY, call, refusal
from tests.support import ROOT

SCRIPTS, TRUST = ROOT / "examples/scripts", "--trust-remote-code"


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    shutil.copytree(SCRIPTS, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))


def train(cluster, name, model, *settings):
    """On two learners, one of which has two ranks."""
    cluster.recipe = cluster.folder / f"{name}.yaml"
    cluster.start("--wait-for=2", f"--set=model.name={model}", *settings)
    for learner in cluster.learner("a", TRUST), cluster.learner("b", TRUST, ranks=2):
        learner.succeeds()
    status = cluster.status()
    assert status["state"] == "finished" and all(it["merged_steps"] for it in status["learners"])
    results.export_run(cluster.directory, cluster.folder / "out")
    return status["held_out"]


@pytest.mark.process
@pytest.mark.long
def test_a_reward_script_goes_from_run_to_an_adapter_that_peft_loads(model, tmp_path):
    tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(100))
    run, out = tmp_path / "run", tmp_path / "out"
    command = *SKERRY, "run", tmp_path / "reward.yaml", "--run-dir", run, "--learners=2"
    command += f"--set=model.name={model}", "--set=train.epochs=7"
    assert TRUST in refusal(*command)
    call(*command, TRUST)
    status = api.status(run)
    held_out = status.details["held_out"]
    assert status.state == "finished" and held_out["loss"] < 0.5 * held_out["base_loss"]
    assert held_out["figures"]["accuracy"] == 1
    api.export(run, out)
    network = peft.AutoPeftModelForSequenceClassification.from_pretrained(out, num_labels=1)
    tokenizer, row = transformers.AutoTokenizer.from_pretrained(out), tiny.pairs(1, seed=5)[0]
    better, worse = (
        network(**tokenizer(row["prompt"] + row[it] + "<|im_end|>", return_tensors="pt")).logits
        for it in ("chosen", "rejected")
    )
    assert better > worse
    scored = results.score(out, results.Scoring(trust_remote_code=True))
    assert scored.loss == pytest.approx(held_out["loss"], rel=1e-3)
    with pytest.raises(SkerryError, match="writes no text"):
        generate.generate(out, ["?"], generate.Asking())


@pytest.mark.long
def test_the_vision_example(cluster, tmp_path):
    model = tiny.write_vision_model(tmp_path / "base")
    held_out = train(cluster, "vision", model, "--set=train.epochs=5")
    assert held_out["loss"] < held_out["base_loss"]
    network = transformers.AutoModelForImageTextToText.from_pretrained(model)
    tuned = peft.PeftModel.from_pretrained(network, tmp_path / "out")
    assert any(it.any() for name, it in tuned.named_parameters() if "lora_B" in name)
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").image_processor


@pytest.mark.long
def test_the_grpo_example(cluster, model, tmp_path, capsys):
    held_out = train(cluster, "grpo", model, "--set=train.epochs=1", "--set=train.lr=0.02")
    assert held_out["goal"] == {"figure": "reward", "is_higher_better": True}
    assert held_out["figures"]["reward"] > held_out["base_figures"]["reward"] + 0.05
    assert cluster.status()["figures"].keys() >= {"reward", "correct", "brief"}
    capsys.readouterr()
    generate.generate(tmp_path / "out", ["1 + 1?"], generate.Asking(True, None, 4, as_json=True))
    assert json.loads(capsys.readouterr().out).keys() == {"prompt", "answer", "base_answer"}


@pytest.mark.long
def test_a_script_that_ends_early_or_never_joins_says_so(cluster, tmp_path):
    (tmp_path / "idle.py").write_text(
        "import os, torch, skerry.learner\n"
        "if 'JOINS' in os.environ: skerry.learner.connect(torch.nn.Linear(2, 2)).step(1)"
    )
    cluster.start(script="idle.py")
    command = sys.executable, "-m", "skerry.learner", "--join", cluster.join, TRUST
    assert "without joining" in call(*command, code=2)
    assert "has ended at 0%" in call(*command, code=2, env={"JOINS": "1"})


@pytest.mark.long
@pytest.mark.process
def test_a_dict_is_run_read_and_exported_from_python(model, tmp_path):
    sections = tiny.sections(tmp_path, model, eval={"prompts": ["1 + 1?"], "max_new_tokens": 3})
    status = api.run(sections, tmp_path / "run", learners=1)
    assert status == api.status(tmp_path / "run") and status.progress == 1
    assert status.details["held_out"]["samples"][0]["prompt"] == "1 + 1?"
    api.export(tmp_path / "run", tmp_path / "out")
    scored = results.score(tmp_path / "out", results.Scoring(max_rows=16))
    assert scored.loss == pytest.approx(status.held_out_loss, rel=1e-3)
