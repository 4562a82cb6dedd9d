"""Runs `tests/isolated/` in a network namespace that has only loopback."""

import sys

import pytest

from testbed.harness import call
from tests.support import ROOT, tool


@pytest.mark.parametrize(("name", "needed"), [("mirror", "minio")])
def test_with_real_servers(isolated, tmp_path, name, needed):
    if not tool(needed):
        pytest.skip(f"needs {needed}: `make .tools/installed`")
    command = "-m", "pytest", "-q", f"--basetemp={tmp_path}/inner", f"tests/isolated/test_{name}.py"
    env = {"SKERRY_TESTS_ARE_ISOLATED": "1"}
    assert " passed" in call(*isolated, sys.executable, *command, env=env, cwd=ROOT)
