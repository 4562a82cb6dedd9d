"""`skerry compare`, with real processes."""

import json
import signal

import pytest

from skerry.cli.compare import report
from skerry.cli.compare.arms import ARMS
from skerry.cli.compare.trial import Result
from testbed import tiny
from testbed.harness import SKERRY, call, refusal, wait_for


@pytest.mark.long
def test_a_sweep_is_interrupted_resumed_reported_and_reused(cluster, model, tmp_path):
    cluster.write_recipe(**tiny.sections(tmp_path, model, rows=3000), sync={"interval_steps": 16})
    out, results = tmp_path / "out", tmp_path / "out/results.jsonl"
    command = [*SKERRY, "compare", cluster.recipe, "--arms=preemption"]
    sweep = cluster.spawn("sweep", [*command, "--out", out])
    wait_for(lambda: list(out.glob("runs/preemption-*/events.jsonl")), 400)
    sweep.signal(signal.SIGINT)
    assert sweep.wait(60) == 130
    first = results.read_text()

    printed = call(*command, "--out", out)
    assert "== baseline" not in printed and results.read_text().startswith(first)
    baseline, half, fleet = map(json.loads, results.read_text().splitlines())
    assert half["tokens"] == pytest.approx(baseline["tokens"] / 2, rel=0.05)
    share = report.share_of_rows(*(it["loss"] - baseline["loss"] for it in (fleet, half)))
    assert f"| {report.percent(share)} |" in printed
    assert fleet["rows_repeated"] > 0 and fleet["tokens"] >= baseline["tokens"]
    assert fleet["loss"] == pytest.approx(baseline["loss"], rel=0.1)
    assert (
        f"{100 * (fleet['loss'] / baseline['loss'] - 1):+.2f}%" in (out / "report.md").read_text()
    )
    assert (out / "plot.png").read_bytes().startswith(b"\x89PNG")

    again = [*command[:-1], "--dry-run", "--out", tmp_path / "new", "--baseline-from", out]
    assert "measured" in call(*again, "--set=sync.codec=int8").splitlines()[0]
    assert "measured" not in call(*again, "--set=train.lr=1e-3")


def test_a_dry_run_lists_every_arm_at_one_total_batch_and_writes_nothing(cluster, model, tmp_path):
    cluster.write_recipe(**tiny.sections(tmp_path, model))
    command = [*SKERRY, "compare", cluster.recipe, "--out", tmp_path / "out", "--dry-run"]
    dealt = call(*command, "--arms=unequal", "--set=train.total_batch_size=6").splitlines()
    assert "1 on batch 6" in dealt[0] and "4 on batch 6" in dealt[-1]
    lines = call(*command, "--arms=all", "--seeds=2", "--set=train.batch_size=8").splitlines()
    assert [line.split()[0] for line in lines] == [
        "baseline",
        "half-rows",
        *ARMS,
        "baseline",
        *ARMS,
    ]
    assert {int(line.split()[5]) * int(line.split()[8]) for line in lines} == {16}
    assert "There is no arm 'int5'" in refusal(*command, "--arms=int5")
    assert "total batch of 6 among 4" in refusal(
        *command, "--arms=unequal", "--set=train.batch_size=3"
    )
    assert not (tmp_path / "out").exists()


def test_each_arm_is_set_against_the_baseline_of_its_own_seed():
    losses = {("baseline", 0): 2.0, ("a", 0): 2.02, ("baseline", 1): 1.0, ("a", 1): 1.03}
    results = [Result("", *key, 1.0, 2, loss, 8, 1, 1, 1, 0, 1) for key, loss in losses.items()]
    assert report.spread(report.summarize(results)[1].gaps) == "+2.00% (+1.00 to +3.00)"


def test_a_gap_as_a_share_of_the_rows():
    assert [report.share_of_rows(gap, 4.0) for gap in (0, 4, 8, -4)] == [1, 0.5, 0.25, 2]
    assert report.percent(report.share_of_rows(1.0, gap_at_half=-0.1)) == "unknown"
