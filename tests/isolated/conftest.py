"""Tests with real servers. `end_to_end/test_isolated.py` runs them with loopback alone."""

import os
import secrets

import pytest

from testbed.harness import Cluster
from tests.support.servers import start_minio

collect_ignore_glob = [] if os.environ.get("SKERRY_TESTS_ARE_ISOLATED") else ["test_*.py"]


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("s3")) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in start_minio(cluster).items():
            patch.setenv(name, value)
        yield "s3://bucket"


@pytest.fixture
def s3(s3_server):
    return f"{s3_server}/{secrets.token_hex(4)}"
