"""`connect` against a real syncer process."""

import json
import re
import sys
import urllib.error
import urllib.request

import pytest
import safetensors.torch
import torch

from skerry.cli.local import results
from skerry.learner import SkerryError, connect
from skerry.syncer import offline
from testbed.harness import SKERRY, call, wait_for
from testbed.toy import Toy

FAST = {"interval_steps": 8}


def anchors(learner):
    return [anchor.values.numpy().tobytes() for anchor in learner.fleet._weights.anchors]


@pytest.mark.process
def test_the_syncer_imports_no_torch():
    script = "import sys, skerry.syncer.server.daemon, skerry.cli.local.fleet; print(*sys.modules)"
    assert not {"torch", "transformers"} & set(call(sys.executable, "-c", script).split())


@pytest.mark.parametrize("codec", ["int4", pytest.param("bf16", marks=pytest.mark.long)])
def test_all_learners_end_on_the_syncers_bits(cluster, toy, codec):
    cluster.start("--wait-for=2", train={"max_tokens": 10_000}, sync=FAST | {"codec": codec})
    learners = [toy("a", model=Toy(seed=1)), toy("b", model=Toy(seed=2), step_seconds=0.02)]
    cluster.await_rounds(10)
    learners.append(toy("late", model=Toy(seed=3)))
    held = [anchors(learner.finish()) for learner in learners]
    found = offline.read(cluster.directory, tensors=True)
    assert held == [[fragment.published.tobytes() for fragment in found.fragments]] * 3
    assert all(learner.fleet.finished and learner.steps for learner in learners)
    assert (learners[0].model.flat() - 1).abs().mean() < 0.15
    assert len(cluster.events("round")) == cluster.status()["global_step"]
    assert len(cluster.events("join")) == len(cluster.events("leave")) == 3


def test_one_learner_at_rate_one_exports_what_it_would_have_trained_alone(cluster, toy, tmp_path):
    plain = {"outer": {"lr": 1, "momentum": 0}, "sync": FAST | {"codec": "fp32"}}
    cluster.start(train={"max_tokens": 1000}, **plain)
    learner, alone = toy("a").finish(), Toy()
    for _ in range(learner.steps):
        alone.train_step(0.01)
    results.export_run(cluster.directory, tmp_path / "out")
    exported = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(exported, dict(alone.state_dict()))


def test_a_joiner_that_does_not_train_sends_zeros(cluster, toy):
    cluster.start(sync=FAST)
    toy("worker")
    cluster.await_rounds(8)
    toy("idler", model=Toy(seed=5), lr=0.0)
    cluster.await_rounds(12, pushed_by="idler")
    sent = [p for it in cluster.events("round") for p in it["pushes"] if p["name"] == "idler"]
    assert {push["rms"] for push in sent} == {0.0}


def test_a_20_mib_tensor_crosses_every_way_at_half_a_byte_a_parameter(cluster, toy, proxy):
    size = 5 << 20
    cluster.start(sync={"interval_steps": 4, "fragments": 1, "codec": "int4"})
    relay = proxy()
    first = toy("a", model=Toy(size), syncer=relay.address)
    cluster.await_rounds(2)

    def sample():
        """Between two rounds, once the broadcast has been applied."""
        cluster.await_rounds(1)
        step = cluster.status()["global_step"]
        wait_for(lambda: first.fleet._link._replica._fragments[0].version >= step)
        return step, dict(relay.bytes)

    first.step_seconds = 0.15
    (start, before), _, _, (stop, after) = sample(), sample(), sample(), sample()
    for direction in ("up", "down"):
        assert 0.3 < (after[direction] - before[direction]) / size / (stop - start) <= 0.56
    second = toy("b", model=Toy(size, seed=1))
    cluster.await_rounds(1, pushed_by="b")
    assert (second.leave().model.flat() - first.leave().model.flat()).abs().mean() < 0.05


def test_the_ranks_of_a_learner_act_together(cluster):
    cluster.start("--wait-for=2", train={"max_tokens": 6000}, sync=FAST)
    pair, single = cluster.toy("pair", ranks=2), cluster.toy("single")
    pair.succeeds(), single.succeeds()
    sums = re.findall(r"sum (\S+)", pair.log.read_text())
    assert len(sums) == 2 and sums[0] == sums[1]
    push = next(p for it in cluster.events("round") for p in it["pushes"] if p["name"] == "pair")
    assert push["tokens"] == 20 * push["steps"]


def test_a_model_that_does_not_fit_is_refused_by_name(cluster, toy):
    cluster.start()
    toy("a")
    cluster.await_rounds(1)
    with pytest.raises(SkerryError, match=r"weight is \[7\] here and \[1000\] in the run"):
        connect(Toy(7), cluster.join)
    with pytest.raises(SkerryError, match=r"bfloat16.*autocast"):
        connect(Toy().bfloat16(), cluster.join)
    assert [it["name"] for it in cluster.status()["learners"]] == ["a"]


def test_status_on_a_live_and_on_a_stopped_run(cluster, toy):
    cluster.start("--http=127.0.0.1:0", sync=FAST)
    command = [*SKERRY, "status", cluster.directory.path]
    assert json.loads(call(*command, "--json"))["state"] == "waiting"
    toy("[bold]<a>")
    cluster.await_rounds(12)
    live = json.loads(call(*command, "--json"))
    assert (live["state"], live["trainable_params"], live["fragments"]) == ("running", 1015, 4)
    assert live["interval_steps"]["target"] == 8 and live["interval_steps"]["mean"] > 0
    assert live["bytes"]["up"] > 0 and live["bytes"]["down"] > 0 and live["waiting_for"]
    assert "[bold]<a>" in call(*command)

    url = re.search(r"http://\S+", cluster.syncer.log.read_text())[0]
    assert json.load(urllib.request.urlopen(url + "status.json"))["state"] == "running"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(urllib.request.Request(url, headers={"Host": "elsewhere.test"}))

    cluster.syncer.kill()
    stopped = json.loads(call(*command, "--json"))
    assert stopped.keys() == live.keys() and stopped["state"] == "waiting" and not stopped["live"]
    assert stopped["global_step"] >= live["global_step"]
