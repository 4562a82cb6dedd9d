import os

import pytest
from harness import Cluster, Proxy

from skerry.common.process import exits

# No test may reach a model hub.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Most of the suite's time goes into starting processes.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PYTHONPATH"] = os.path.join(os.path.dirname(__file__), "site")
exits.collect_rarely()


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
    from toy import ToyThread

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
    import tiny

    return tiny.write_model(tmp_path_factory.mktemp("model"))
