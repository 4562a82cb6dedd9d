"""Real servers and mocks on loopback."""

import contextlib
import http.server
import secrets
import socket
import threading

import pytest

from testbed.harness import wait_for
from tests.support import tool


def required(name):
    return tool(name) or pytest.skip(f"needs {name}, which `.ci/run` installs")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def start_minio(cluster, prefix=()):
    """With the bucket `bucket`. Returns variables that send S3 clients there, and nowhere else."""
    folder, secret, address = cluster.folder, secrets.token_hex(8), f"127.0.0.1:{free_port()}"
    own = {"MINIO_ROOT_USER": secret, "MINIO_ROOT_PASSWORD": secret, "HOME": str(folder)}
    own |= dict.fromkeys(["MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"], "off")
    command = *prefix, required("minio"), "server", folder / "s3", "--address", address
    cluster.spawn("minio", command, own)
    wait_for(lambda: "API:" in (folder / "minio.log").read_text())
    (folder / "s3/bucket").mkdir()
    keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], secret)
    return keys | {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_EC2_METADATA_DISABLED": "true"}


@contextlib.contextmanager
def mock_server(answer):
    """Yields its URL. `answer` takes a request, and returns a code and a text."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            code, text = answer(self)
            self.send_response(code)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode() * (self.command != "HEAD"))

        do_PUT = do_POST = do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
