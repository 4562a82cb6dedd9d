import os
import subprocess
import sys

import pytest

from skerry.common.process import exits
from testbed.harness import Cluster, Proxy
from tests.support import SITE

# No test may reach a model hub.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["SKERRY_METADATA_URL"] = "off"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Most of the suite's time goes into starting processes.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PYTHONPATH"] = str(SITE)
exits.collect_rarely()


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.process)


@pytest.fixture(autouse=True)
def only_marked_tests_start_python(request, monkeypatch):
    """So that `make test-quick` stays quick."""

    def start(process, command, *arguments, real=subprocess.Popen.__init__, **options):
        assert sys.executable not in command, "mark this test with @pytest.mark.process"
        real(process, command, *arguments, **options)

    if not request.node.get_closest_marker("process"):
        monkeypatch.setattr(subprocess.Popen, "__init__", start)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SKERRY_STATE", str(tmp_path / "state"))
    monkeypatch.delenv("SKERRY_JOIN", raising=False)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def isolated(cluster):
    return cluster.machine() or pytest.skip("needs root and iproute2, to make a network namespace")


@pytest.fixture
def proxy(cluster):
    def make():
        relay = Proxy(cluster.address)
        cluster.callback(relay.close)
        return relay

    return make


@pytest.fixture
def toy(cluster):
    """Starts a learner in a thread of the test's own process."""
    from testbed.toy import ToyThread

    threads = []

    def start(name, **options):
        threads.append(ToyThread(cluster.join, name, **options))
        return threads[-1]

    yield start
    for thread in threads:
        if thread.is_alive() and thread.fleet:
            thread.fleet._link._fail(RuntimeError("the test is over"))
            thread.join(10)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from testbed import tiny

    return tiny.write_model(tmp_path_factory.mktemp("model"))
