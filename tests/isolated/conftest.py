"""Tests that use a cloud's SDK. `end_to_end/test_isolated.py` runs them with loopback alone."""

import os
import secrets
import socket

import fsspec
import pytest

from testbed.harness import Cluster, wait_for
from tests.support import tool

collect_ignore_glob = [] if os.environ.get("SKERRY_TESTS_ARE_ISOLATED") else ["test_*.py"]


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """MinIO on loopback. The environment sends every S3 client there, and nowhere else."""
    folder, secret = tmp_path_factory.mktemp("s3"), secrets.token_hex(8)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    own = {"MINIO_ROOT_USER": secret, "MINIO_ROOT_PASSWORD": secret, "HOME": str(folder)}
    own |= dict.fromkeys(["MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"], "off")
    with Cluster(folder) as cluster, pytest.MonkeyPatch.context() as patch:
        cluster.spawn(
            "minio", [tool("minio"), "server", folder / "data", "--address", address], own
        )
        wait_for(lambda: "API:" in (folder / "minio.log").read_text())
        patch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, secret)
        fsspec.filesystem("s3").mkdir("bucket")
        yield "s3://bucket"


@pytest.fixture
def s3(s3_server):
    return f"{s3_server}/{secrets.token_hex(4)}"
