"""What each release stored and offered still works."""

import dataclasses
import itertools
import json
import os
import shutil
import sys

import peft
import pytest

from skerry.cli.local import results
from skerry.cli.watch import admin
from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import amend, load_recipe
from skerry.common.config.run import Vocabulary
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from skerry.learner.tasks.registry import task_for
from skerry.learner.training.job import train_alone
from skerry.syncer.mirror import restore
from testbed.harness import LEARNER, SKERRY, Cluster, call, run
from testbed.toy import ToyThread
from tests.released import pinned, surface
from tests.support import FAKES, ROOT


@pytest.fixture(params=pinned.RELEASES)
def root(request, tmp_path):
    return pinned.restore(request.param, tmp_path / request.param)


def only_in(version):
    return pytest.mark.parametrize("root", [version], indirect=True)


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def released_part(found, old):
    """Leaves out the keys that were added since."""
    if isinstance(old, dict):
        return {key: released_part(found[key], it) for key, it in old.items()}
    if isinstance(old, list):
        return [released_part(*pair) for pair in zip(found, old, strict=True)]
    return found


def test_the_public_surface_has_lost_nothing(root):
    released = (root / "surface.txt").read_text().splitlines()
    assert len(released) > 400 and not set(released) - set(surface.allowed())


@pytest.mark.parametrize(
    ("root", "name"),
    [
        *itertools.product(pinned.RELEASES, ["lora", "full", "custom", "baseline"]),
        *itertools.product(["v2"], ["dpo", "script"]),
    ],
    indirect=["root"],
)
def test_a_run_opens_and_exports_the_same_bits(root, name):
    directory, old = RunDir(root / name / "run"), expected(root / name)
    assert released_part(admin.status_of(directory).as_dict(), old["status"]) == old["status"]
    assert directory.read().terms == old["terms"]
    results.export_run(directory, root / "again")
    assert pinned.tensor_digest(root / "again") == old["export"]


def resume(folder, start_learner):
    """Under the recipe and the join file that the release wrote."""
    old = expected(folder)["status"]
    join = shutil.copy(folder / "run/join.json", folder / "old-join.json")
    recipe = json.loads((folder / "run/run.json").read_text())["recipe"]
    recipe["sync"]["lease_seconds"] = 3
    with Cluster(folder) as cluster:
        cluster.start("--set=sync.lease_seconds=3")
        # It has the release's defaults, and no key that a released learner would refuse.
        assert json.loads(cluster.directory.run_file.read_text())["recipe"] == recipe
        assert cluster.directory.read().terms == expected(folder)["terms"]
        start_learner(cluster, join)
        new = cluster.status()
    assert not cluster.directory.read().recipe.has_total_batch
    assert new["state"] == "finished" and new["global_step"] > old["global_step"]
    assert new["rows"]["merged"] == new["rows"]["total"] == old["rows"]["total"]
    return new


def built_in_learner(env=None):
    def start(cluster, join):
        flags = f"--join={join}", f"--syncer={cluster.address}", "--name=a"
        cluster.spawn("a", [*LEARNER, *flags], env).succeeds()

    return start


@pytest.mark.parametrize(
    ("root", "name"),
    [
        *itertools.product(pinned.RELEASES, ["lora"]),
        *(pytest.param(it, "full", marks=pytest.mark.long) for it in pinned.RELEASES),
        pytest.param("v2", "dpo", marks=pytest.mark.long),
    ],
    indirect=["root"],
)
@pytest.mark.process
def test_a_killed_fleet_resumes(root, name):
    held_out = resume(root / name, built_in_learner())["held_out"]
    assert held_out["loss"] < expected(root / name)["status"]["held_out"]["loss"]


@pytest.mark.long
@pytest.mark.process
def test_a_released_learner_trains_with_this_syncer(root, tmp_path):
    (tmp_path / "skerry").mkdir()
    commit = pinned.RELEASES[root.name]
    if run("git", "archive", "-o", tmp_path / "old.tar", commit, cwd=ROOT).returncode:
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(tmp_path / "old.tar", tmp_path / "skerry")
    released = {"PYTHONPATH": str(tmp_path)}
    resume(root / "lora", built_in_learner(released))
    where = "import skerry.learner; print(skerry.learner.__file__)"
    assert call(sys.executable, "-c", where, env=released).startswith(str(tmp_path))


@pytest.mark.process
def test_a_custom_run_resumes_and_a_launch_record_reaches_it(root, monkeypatch):
    monkeypatch.setenv("SKERRY_STATE", str(root / "state"))
    env = {"PATH": f"{FAKES}/bin:{os.environ['PATH']}"}

    def start(cluster, join):
        env["FAKE_FORWARD"] = cluster.address
        assert "is kept" in call(*SKERRY, "snapshot", "launched", env=env)
        ToyThread(join, "a", syncer=cluster.address).finish()

    assert resume(root / "custom", start)["tokens"] >= 3000


def test_a_finished_baseline_is_not_trained_again(root):
    directory = RunDir(root / "baseline/run")
    before = directory.baseline_weights.stat().st_mtime_ns
    train_alone(load_recipe(root / "baseline/recipe.yaml"), directory, False)
    assert directory.baseline_weights.stat().st_mtime_ns == before


def test_an_export_loads_scores_the_same_and_may_be_replaced(root):
    export, old = root / "export", json.loads((root / "export-score.json").read_text())
    assert peft.AutoPeftModelForCausalLM.from_pretrained(export).peft_config["default"].r == 2
    found = released_part(vars(results.score(export, results.Scoring())), old)
    assert found == old | {"loss": pytest.approx(old["loss"], rel=1e-5)}
    results.export_run(RunDir(root / "baseline/run"), export)
    assert pinned.tensor_digest(export) == expected(root / "baseline")["export"]


@only_in("v2")
def test_a_mirror_is_read_and_restored(root, tmp_path):
    old, url = expected(root / "lora"), f"file://{root}/mirror"
    assert restore.status_of(url).global_step == old["status"]["global_step"]
    restore.restore(url, target := tmp_path / "restored")
    shutil.rmtree(root / "model")  # The mirror holds the inputs too.
    results.export_run(RunDir(pinned.fill_in(target)), root / "again")
    assert pinned.tensor_digest(root / "again") == old["export"]


@only_in("v1")
def test_a_released_run_keeps_the_rows_that_it_began_with(root):
    """Today its change log would be skipped, its object's test rows left, and a column refused."""
    row = {"prompt": "a", "completion": "b", "background": "A column that the release left out."}
    (folder := root / "data").mkdir()
    (folder / "CHANGELOG.txt").write_text('{"prompt": "a", "completion": "b"}\n' * 2)
    (folder / "rows.json").write_text(json.dumps({"test": [row] * 3, "train": [row]}))
    directory = RunDir(root / "lora/run")
    recipe = load_recipe(root / "lora/recipe.yaml", [f"data.path={folder}"])
    begun = new_run("fleet", amend(recipe, root, [f"data.path={folder}/*"]))
    directory.write(dataclasses.replace(begun, recipe=recipe, format=1))
    task = task_for(RunInputs(directory.continuation(new_run("fleet", recipe))))
    assert len(task.training_rows()) == 1 + 3


@only_in("v1")
def test_no_later_check_refuses_a_run_of_format_1(root):
    def chat(question, role="assistant"):
        return {"messages": [{"role": "user", "content": question}, {"role": role, "content": "b"}]}

    rows = [chat(""), chat("a", role="narrator"), chat("a") | {"choices": ["b", "c"]}]
    (root / "rows.jsonl").write_text("".join(json.dumps(it) + "\n" for it in rows))
    flags = f"data.path={root}/rows.jsonl", "data.chat_template=chatml", "model.add_tokens=<new>"
    run = new_run("fleet", load_recipe(root / "lora/recipe.yaml", flags))
    with pytest.raises(SkerryError, match="narrator"):
        task_for(RunInputs(run)).training_rows()
    task = task_for(RunInputs(dataclasses.replace(run, format=1)))
    found = task.survey(0)
    assert (found.facts["usable"], found.facts["dropped"], found.refusal) == (
        2,
        {"no answer": 1},
        None,
    )
    assert task.data.base.vocabulary == Vocabulary(stops=("<|im_end|>",))
