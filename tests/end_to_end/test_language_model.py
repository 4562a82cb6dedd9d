"""The built-in task, from the command line."""

import json
import shutil
import signal

import peft
import pytest
import torch
import transformers

from skerry.cli.local import results
from skerry.common.errors import SkerryError
from skerry.common.process import hardware
from skerry.learner.artifacts.trained import ExportOptions
from skerry.learner.client.inputs import RunInputs
from skerry.learner.tasks.language.task import LanguageTask
from testbed import tiny
from testbed.harness import LEARNER, SKERRY, call, is_gone, refusal, wait_for

IDS = torch.arange(20)[None]


def run_command(cluster, *flags):
    return [*SKERRY, "run", cluster.recipe, "--run-dir", cluster.directory.path, *flags]


def test_run_export_and_eval(cluster, model, tmp_path):
    cluster.write_recipe(**tiny.sections(tmp_path, model, rows=800))
    assert "800 (of 800, 0 repeated)" in call(*run_command(cluster, "--learners=2"))
    run, adapter, whole = cluster.directory.path, tmp_path / "adapter", tmp_path / "whole"
    call(*SKERRY, "export", run, "--out", adapter)
    results.export_run(cluster.directory, whole, ExportOptions(merge=True))

    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    merged = transformers.AutoModelForCausalLM.from_pretrained(whole)
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(whole).chat_template == tiny.CHATML

    loss = json.loads(call(*SKERRY, "eval", adapter, "--json"))["loss"]
    for target in (run, whole):
        assert results.score(target, results.Scoring()).loss == pytest.approx(loss, rel=1e-4)
    assert loss < 0.7 * results.score(run, results.Scoring(before_training=True)).loss
    with pytest.raises(SkerryError, match="not an earlier export"):
        results.export_run(cluster.directory, model, ExportOptions(merge=True))


@pytest.mark.long
def test_run_restarts_what_dies_and_ctrl_c_leaves_a_resumable_run(cluster, model, tmp_path):
    sections = tiny.sections(tmp_path, model, rows=400, train={"epochs": 10**4})
    cluster.write_recipe(**sections, sync={"outage_seconds": 5})
    supervisor = cluster.spawn("run", run_command(cluster, "--learners=1"))
    seen = set()
    for victim in ("syncer", "--name=learner-0"):
        cluster.await_rounds(4)
        seen.update(supervisor.family())
        [process for process in supervisor.family() if victim in process.cmdline()][-1].kill()
    wait_for(lambda: len(cluster.events("join")) == 2)
    cluster.await_rounds(4)
    seen.update(supervisor.family())
    repeated = cluster.status()["rows"]["repeated"]
    supervisor.signal(signal.SIGINT)
    assert supervisor.wait(60) == 130
    assert all(is_gone(process) for process in seen)
    assert cluster.events("leave")[-1]["cause"] == "left"
    assert "Traceback" not in (cluster.directory.logs / "learner-0.log").read_text()
    assert cluster.status()["rows"]["repeated"] == repeated

    step = cluster.status()["global_step"]
    call(*run_command(cluster, "--learners=1", f"--set=train.max_rounds={step + 8}"))
    assert cluster.status()["global_step"] == step + 8


def test_a_killed_learner_rejoins_from_a_blank_machine_with_other_ranks(cluster, model, tmp_path):
    """The second life cannot see the head's files where the recipe names them."""
    head = tmp_path / "head"
    shutil.copytree(model, head / "model")
    sections = tiny.sections(head, head / "model", rows=501, train={"epochs": 2, "batch_size": 3})
    cluster.start(**sections)
    first = cluster.learner("a")
    cluster.await_rounds(6)
    first.kill()
    blank = tmp_path / "blank"
    blank.mkdir()
    (blank / "sitecustomize.py").write_text(
        "import pathlib\n"
        "is_file = pathlib.Path.is_file\n"
        f"pathlib.Path.is_file = lambda p: not str(p).startswith({str(head)!r}) and is_file(p)\n"
    )
    cluster.learner("a", ranks=2, env={"PYTHONPATH": str(blank)}).succeeds()
    status = cluster.status()
    assert status["state"] == "finished" and status["learners"][0]["incarnations"] == 2
    assert status["rows"]["merged"] == status["rows"]["total"] == 1002
    cached = {path.name for path in (tmp_path / "cache").rglob("*")}
    assert {"train.jsonl", "model.safetensors"} <= cached


@pytest.mark.long
def test_sigterm_through_torchrun_loses_no_row_and_a_dead_rank_ends_the_job(
    cluster, model, tmp_path
):
    cluster.start(**tiny.sections(tmp_path, model, train={"epochs": 10**4}))
    job = cluster.learner("a", ranks=2)
    cluster.await_rounds(4)
    job.signal(signal.SIGTERM)
    job.wait(30)
    status = cluster.status()
    assert status["learners"][0]["state"] == "left" and status["learners"][0]["wasted_steps"] == 0
    assert status["rows"]["merged"] > 0 == status["rows"]["repeated"]

    job = cluster.learner("a", ranks=2)
    cluster.await_rounds(2)
    family = job.family()
    family[-1].kill()
    assert job.wait(60) != 0
    assert all(is_gone(process) for process in family)


@pytest.mark.long
def test_exit_codes_tell_finished_from_retryable(cluster, model, tmp_path):
    cluster.start(**tiny.sections(tmp_path, model, train={"epochs": 10**4}))
    learner = cluster.learner("a")
    cluster.await_rounds(2)
    learner.signal(signal.SIGTERM)
    assert learner.wait(30) == 75
    cluster.syncer.kill()
    cluster.start("--set=train.max_rounds=4")
    wait_for(lambda: cluster.status()["state"] == "finished")
    cluster.learner("a").succeeds()


@pytest.mark.long
def test_run_reports_a_learners_mistake_once_and_recovers_when_it_is_mended(
    cluster, model, tmp_path
):
    cluster.write_recipe(**tiny.sections(tmp_path, model, rows=8))
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write('{"prompt": "cut off\n')
    assert "train.jsonl, line 9" in refusal(*run_command(cluster, "--learners=1"))
    tiny.write_jsonl(tmp_path / "train.jsonl", tiny.sums(8))
    assert cluster.start().status()["state"] == "waiting"


def test_an_unknown_model_and_an_unknown_key_are_named(cluster, tmp_path):
    cluster.write_recipe(**tiny.sections(tmp_path, "nobody/nothing"))
    baseline = [*LEARNER, "--recipe", cluster.recipe, "--run-dir", tmp_path / "baseline"]
    assert "Cannot load the model nobody/nothing" in refusal(*baseline)
    assert "Did you mean train.lr?" in refusal(*run_command(cluster, "--set", "train.lrr=1"))
    assert "no run.json" in refusal(*SKERRY, "status", tmp_path)


def test_a_models_own_code_runs_only_by_the_learners_flag(cluster, tmp_path):
    folder, proof = tmp_path / "custom", tmp_path / "ran"
    folder.mkdir()
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(proof)!r}, 'w').close()")
    cluster.start(**tiny.sections(tmp_path, folder))
    with pytest.raises(SkerryError, match="pass --trust-remote-code"):
        LanguageTask(
            RunInputs(cluster.directory.read(), None, None, trust_remote_code=False)
        ).data.base.config()
    assert not proof.exists()
    assert "not a recipe key" in refusal(
        *run_command(cluster, "--set=model.trust_remote_code=true")
    )


def test_learners_get_their_own_gpus_or_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    shares = hardware.divide_hardware(list("01234"), cores=16, learners=3, nproc=2)
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares] == ["0,1", "2,3", "0,1"]
    assert (
        hardware.divide_hardware([], cores=16, learners=2, nproc=2)
        == [{"OMP_NUM_THREADS": "4"}] * 2
    )
    with pytest.raises(SkerryError, match="needs 2 GPUs"):
        hardware.divide_hardware(["0"], cores=16, learners=1, nproc=2)


@pytest.mark.long
def test_a_sharded_learner_beside_a_whole_one_and_the_best_snapshot(cluster, model, tmp_path):
    sections = tiny.sections(tmp_path, model, rows=1200, tuning={"method": "full"})
    cluster.start("--wait-for=2", **sections, snapshots={"every_rounds": 4, "keep": 2})
    learners = cluster.learner("sharded", "--shard=fsdp", ranks=2), cluster.learner("whole")
    for learner in learners:
        learner.succeeds()
    assert "on 2 ranks, sharded" in learners[0].log.read_text()
    status, run = cluster.status(), cluster.directory
    assert all(it["merged_steps"] > 5 for it in status["learners"]) and not status["warnings"]
    held_out = status["held_out"]
    assert (
        held_out["step"] == status["global_step"] and held_out["loss"] < 0.5 * held_out["base_loss"]
    )

    call(*SKERRY, "export", run.path, "--best", "--out", tmp_path / "best")
    best = results.score(tmp_path / "best", results.Scoring()).loss
    assert best == pytest.approx(held_out["best_loss"], rel=1e-5)
    results.export_run(run, tmp_path / "last")
    last = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "last")
    assert last.lm_head.weight is last.model.embed_tokens.weight
    assert results.score(tmp_path / "last", results.Scoring()).loss == pytest.approx(
        held_out["loss"], rel=0.01
    )


@pytest.mark.long
def test_a_run_that_ends_worse_than_it_began_says_so_and_keeps_its_best(cluster, model, tmp_path):
    sections = tiny.sections(tmp_path, model, rows=400, tuning={"method": "full"})
    tiny.write_jsonl(tmp_path / "test.jsonl", [{"text": "ZQXJKW" * 9}])
    cluster.start(**sections, snapshots={"every_rounds": 2, "keep": 2})
    cluster.learner("a").succeeds()
    assert "WORSE THAN THE BASE MODEL" in call(*SKERRY, "status", cluster.directory.path)
    assert "WORSE THAN THE BASE MODEL" in cluster.syncer.log.read_text()
    held_out = cluster.status()["held_out"]
    assert held_out["best_step"] < held_out["step"] - 8
    results.export_run(cluster.directory, tmp_path / "out", moment="best")
    best = results.score(tmp_path / "out", results.Scoring()).loss
    assert best == pytest.approx(held_out["best_loss"], rel=1e-5)
    results.export_run(cluster.directory, tmp_path / "out", moment=held_out["step"])
    assert results.score(tmp_path / "out", results.Scoring()).loss > held_out["base_loss"]
    with pytest.raises(SkerryError, match="Kept steps: "):
        results.export_run(cluster.directory, tmp_path / "out", moment=10**6)


@pytest.mark.long
def test_patience_ends_a_run_that_overfits_and_its_export_is_the_best(cluster, model, tmp_path):
    sections = tiny.sections(tmp_path, model, rows=4, tuning={"method": "full"})
    sections["train"] |= {"max_steps": 3000, "warmup_steps": 5}
    cluster.start(**sections, eval={"every": 0.005, "patience": 2, "max_rows": 32})
    cluster.learner("a").succeeds()
    status = cluster.status()
    held_out = status["held_out"]
    assert status["ended_early"] and (status["total_batch_size"], status["total_steps"]) == (
        8,
        3000,
    )
    assert held_out["best_loss"] < min(held_out["loss"], held_out["base_loss"])
    results.export_run(cluster.directory, tmp_path / "out")
    exported = results.score(tmp_path / "out", results.Scoring()).loss
    assert exported == pytest.approx(held_out["best_loss"], rel=1e-4)


@pytest.mark.long
def test_run_goes_on_without_an_evicted_learner_and_takes_it_back(cluster, model, tmp_path):
    cluster.write_recipe(**tiny.sections(tmp_path, model, train={"epochs": 10**4}))
    supervisor, run = cluster.spawn("run", run_command(cluster)), cluster.directory
    cluster.await_rounds(4, pushed_by="learner-1")
    call(*SKERRY, "evict", run.path, "learner-1")
    wait_for(lambda: "error:" in (run.logs / "learner-1.log").read_text())
    cluster.await_rounds(40)
    call(*SKERRY, "admit", run.path, "learner-1")
    cluster.await_rounds(4, pushed_by="learner-1")
    call(*SKERRY, "finish", run.path)
    supervisor.succeeds()
