"""Runs `tests/isolated/` in a network namespace that has only loopback."""

import sys

import pytest

from testbed.harness import call
from tests.support import ROOT
from tests.support.servers import required


@pytest.mark.parametrize(
    ("names", "needed"),
    [("mirror buckets trackers", "minio"), ("kubernetes", "kube-apiserver"), ("proxy", "squid")],
)
def test_with_real_servers(isolated, tmp_path, pytestconfig, names, needed):
    required(needed)
    files = (f"tests/isolated/test_{name}.py" for name in names.split())
    command = "-m", "pytest", "-q", f"--basetemp={tmp_path}/inner", *files
    command += "-m", pytestconfig.option.markexpr
    env = {"SKERRY_TESTS_ARE_ISOLATED": "1"}
    assert " passed" in call(*isolated, sys.executable, *command, env=env, cwd=ROOT)
