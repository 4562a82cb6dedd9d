"""The systemd unit, budgets, and what a launched machine does by itself."""

import itertools
import json
import os
import random
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch

from skerry.cli.launch.quote import Quote
from skerry.common.config.recipe import Recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.common.process import hardware
from skerry.deploy import node
from skerry.deploy.pricing import budget
from skerry.deploy.pricing.gpus import Machines, parse_machines
from skerry.deploy.pricing.prices import read_prices
from skerry.learner.device import placement
from skerry.learner.device.sizing import ModelSize
from testbed.harness import SKERRY, call, refusal, run, wait_for
from tests.support import FAKES, ROOT

DEPLOY = ROOT / "deploy"
PRICES = (
    "cloud,region,gpu,count,price\naws,us-east-2,l4,1,0.30\ngcp,,a100-80gb,4,5.5\naws,,h100,8,20\n"
)


@pytest.mark.process
def test_the_unit_passes_systemds_own_check(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd")
    text = (DEPLOY / "skerry-syncer.service").read_text()
    unit = tmp_path / "skerry-syncer.service"
    unit.write_text(text.replace("=/opt/skerry/bin", f"={Path(sys.executable).parent}"))
    result = run("systemd-analyze", "verify", unit)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("aws:8xa100@us-east-2", Machines("aws", 1, 8, "a100", "us-east-2")),
        ("GCP:2x4xL4", Machines("gcp", 2, 4, "L4")),
        ("a100-80gb", Machines(None, 1, 1, "a100-80gb")),
        ("2xrtx4090", Machines(None, 1, 2, "rtx4090")),
    ],
)
def test_machines_as_the_flag_names_them(text, expected):
    assert parse_machines(text) == expected == parse_machines(str(expected))


def test_the_chosen_fleet_is_the_best_that_the_budget_allows():
    for seed in range(50):
        pick = random.Random(seed)
        offers = [
            budget.Candidate(None, pick.randint(1, 99), pick.uniform(1, 9), 0.1) for _ in "abcde"
        ]
        fleets = (f for n in range(5) for f in itertools.combinations_with_replacement(offers, n))
        within = (f for f in fleets if sum(it.rent + it.egress for it in f) <= 12)
        best = max(sum(it.teraflops for it in fleet) for fleet in within)
        assert sum(it.teraflops for it in budget.choose(offers, 12, 4)) == best


def test_a_budget_rents_only_machines_that_the_model_fits(tmp_path):
    (path := tmp_path / "prices.csv").write_text(PRICES)
    recipe = Recipe(model={"name": "m"}, data={"path": "d"})
    small, large = (
        Quote(recipe, ModelSize(10**7, 2 * size, 10**9, size, 2048), 10**5, 0.09)
        for size in (10**9, 70 * 10**9)
    )
    assert {it.gpu for it in small.best_fleet(5, read_prices(path), 8)} == {"l4"}
    assert [str(it) for it in large.best_fleet(13, read_prices(path), 8)] == ["gcp:4xa100-80gb"] * 2
    with pytest.raises(SkerryError, match=r"gcp:4xa100-80gb, takes a --budget of [56]\."):
        large.best_fleet(5, read_prices(path), 8)


def test_price_files_as_spreadsheets_save_them(tmp_path):
    (clean := tmp_path / "clean.csv").write_text(PRICES)
    saved = PRICES.replace(",", ";").replace("0.30", "$ 0,30").replace("price", "Price ($/h)")
    (path := tmp_path / "saved.csv").write_text(
        f"My prices\n\n{saved};;;;\n", "utf-16", newline="\r\n"
    )
    assert read_prices(path) == read_prices(clean)
    path.write_text(PRICES.replace("h100", "h1000"))
    with pytest.raises(SkerryError, match="line 4: the GPU 'h1000'"):
        read_prices(path)


def test_a_relaunch_fits_the_gpus_that_are_there_or_fails_at_once():
    assert (node.fit(8, 1, 4), node.fit(4, 2, 6)) == (4, 4)
    with pytest.raises(SkerryError, match="needs 8 GPUs here, and there are 4"):
        node.fit(8, 2, 4)
    with pytest.raises(SkerryError, match="nvidia-smi"):
        node.fit(1, 1, 0)


def test_the_next_job_waits_until_no_process_holds_its_card(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\ncd "$(dirname "$0")"\ncase $1 in *gpu=*) printf "0, GPU-a\\n1, GPU-b\\n";; *)\n'
        'echo >> asked; echo "GPU-b, 8, [N/A]"\n'
        '[ "$(wc -l < asked)" -gt 2 ] || echo "GPU-a, 9, [N/A]";; esac\n'
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    hardware.wait_until_free(["0"])
    assert (tmp_path / "asked").read_text() == "\n" * 3


def test_a_gpu_that_will_not_start_is_named_and_not_replaced_by_the_cpu(monkeypatch):
    def fails():
        warnings.warn("CUDA initialization: Error 802: system not yet initialized", stacklevel=1)

    monkeypatch.setattr(torch.cuda, "is_available", fails)
    with pytest.raises(SkerryError, match="fabric manager"):
        placement.local_device()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SkerryError, match="finds no GPU"):
        placement.require_gpu()


@pytest.mark.parametrize(("cards", "build"), [("7.0", "cu126"), ("7.5", "auto"), ("10.0", "auto")])
@pytest.mark.process
def test_the_build_of_torch_goes_by_the_card_too(tmp_path, cards, build):
    (folder := tmp_path / "build").mkdir()
    shutil.copy(DEPLOY / "setup.sh", folder)
    (folder / "python.txt").write_text("3.11")
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {cards}; echo {cards}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"FAKE_SKY": str(tmp_path), "FAKE_PYTHON": sys.executable}
    call(
        "bash",
        folder / "setup.sh",
        "auto",
        env=env | {"PATH": f"{tmp_path}:{FAKES}/bin:{os.environ['PATH']}"},
    )
    assert (tmp_path / "uv.log").read_text().count(f"--torch-backend {build} ") == 2


def test_a_card_that_torch_has_no_kernels_for_is_named():
    cuda_13 = ["sm_75", "sm_80", "sm_90a", "sm_100", "sm_120", "compute_120"]
    placement.require_kernels((7, 5), cuda_13), placement.require_kernels((8, 9), cuda_13)
    with pytest.raises(SkerryError, match=r"capability is 7\.0.*cu126"):
        placement.require_kernels((7, 0), cuda_13)


@pytest.mark.long
def test_a_deserted_head_exports_what_it_has_and_a_node_gives_up_on_it(cluster, toy, tmp_path):
    cluster.write_recipe(sync={"interval_steps": 4})
    head = sys.executable, "-m", "skerry.deploy.head", cluster.recipe, "--give-up-hours=0.006"
    flags = "--run-dir", cluster.directory.path, "--output", tmp_path / "model"
    process = cluster.spawn("head", [*head, *flags])
    wait_for(cluster.join.exists)
    learner = toy("a")
    cluster.await_rounds(2)
    process.family()[1].kill()
    wait_for(lambda: len(cluster.events("start")) == 2)
    cluster.await_rounds(2)
    learner.leave()
    process.succeeds()
    assert (tmp_path / "model/model.safetensors").exists()
    command = (
        sys.executable,
        "-m",
        "skerry.deploy.node",
        "--name=b",
        "--cpu",
        "--join",
        cluster.join,
    )
    assert "Giving up" in refusal(*command, "--patience-minutes=0.01")


@pytest.mark.long
def test_a_head_goes_on_from_its_mirror_under_a_higher_limit(cluster, toy, tmp_path):
    mirror, joins = f"file://{tmp_path}/mirror", []
    cluster.write_recipe(sync={"interval_steps": 4}, mirror={"url": mirror, "every_seconds": 1})
    for name, limit, flags in ("first", 140, []), ("second", 175, [f"--restore={mirror}"]):
        cluster.directory = RunDir(tmp_path / name)
        cluster.join = cluster.directory.join_file
        flags += f"--run-dir={cluster.directory.path}", f"--output={tmp_path}/model"
        flags += '--rates={"learners": {"a": 3600}}', f"--max-dollars={limit}"
        head = cluster.spawn(
            name, [sys.executable, "-m", "skerry.deploy.head", cluster.recipe, *flags]
        )
        wait_for(lambda head=head: "Listening" in head.log.read_text())
        joins.append(toy("a").finish().steps)
        head.succeeds()
        status = cluster.status()
        assert status["ended_early"] and limit - 120 < status["dollars"]["spent"] < limit
    assert min(joins) > 0 and status["tokens"] == 10 * sum(joins)


@pytest.mark.process
@pytest.mark.long
def test_smoke_tries_the_smallest_first_and_cleans_up(model, tmp_path):
    broken = shutil.copytree(model, tmp_path / "bro|ken")
    (broken / "config.json").write_text("{")
    out = tmp_path / "smoke"
    assert "Failed" in call(*SKERRY, "smoke", "qwen3-32b", model, broken, "--out", out, code=2)
    results = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    assert [it["result"] for it in results] == ["failed", "passed", "skipped"]
    assert results[1]["loss"] < results[1]["base_loss"]
    assert sorted(path.name for path in out.iterdir()) == ["report.md", "results.jsonl"]
    assert "bro\\|ken" in (out / "report.md").read_text()
