"""`skerry doctor`, on the CPU."""

import json

import pytest
import torch

from skerry.cli.local import doctor
from skerry.common.config.recipe import Recipe
from skerry.learner import checks
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.ranks import Ranks
from skerry.learner.weights import device_codec
from testbed.harness import SKERRY, call


@pytest.mark.process
@pytest.mark.long
def test_every_check_passes_on_a_cpu():
    report = json.loads(call(*SKERRY, "doctor", "--json", env={"CUDA_VISIBLE_DEVICES": ""}))
    assert [(it["check"], it["result"]) for it in report["checks"]] == [
        (name, "passed")
        for name in ("device", "codecs", "gradient", "memory", "fleet", "all-reduce", "sharding")
    ]
    assert report["passed"] and report["versions"]["torch"] == torch.__version__


@pytest.mark.process
def test_a_card_that_torch_cannot_use_gets_a_cause_and_a_cure(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    assert not doctor.doctor(as_json=False)
    _, device, cure, *others, _ = capsys.readouterr().out.splitlines()
    assert "failed" in device and "finds no GPU" in device and "nvidia-smi" in cure
    assert len(others) == 5 and all("skipped" in it for it in others)


def test_a_codec_that_is_off_by_a_bit_is_caught(monkeypatch):
    def accumulate(target, *what, real=device_codec.accumulate):
        real(target, *what)
        target *= 1 + 2**-20

    monkeypatch.setattr(device_codec, "accumulate", accumulate)
    recipe = Recipe(model={"name": "m"}, data={"path": "d"})
    with pytest.raises(ValueError, match="gives other bits"):
        checks.Checks(recipe, Ranks(), DeviceMemory(torch.device("cpu"))).codecs()
