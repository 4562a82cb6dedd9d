"""The read-only HTTP side: `/status.json`. Off loopback it asks for the token."""

import hmac
import ipaddress
import json
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from ..common.errors import SkerryError
from ..common.join import split_address
from .status import Status


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def serve(address: str, token: str, status: Callable[[], Status]) -> ThreadingHTTPServer:
    host, port = split_address(address, "--http")

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            given = self.headers.get("Authorization", "").encode()
            # The Host check keeps out a web page whose own name resolves to loopback.
            named = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            is_local = is_loopback(host) and is_loopback(named)
            if not is_local and not hmac.compare_digest(given, f"Bearer {token}".encode()):
                self.send_error(HTTPStatus.UNAUTHORIZED, "Send the join file's token as a Bearer")
            elif urlsplit(self.path).path != "/status.json":
                self.send_error(HTTPStatus.NOT_FOUND, "Try /status.json")
            else:
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(status()).encode())

        def log_message(self, *_arguments: Any) -> None:
            """Requests are not logged."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host.strip("[]"), port), Handler)
    except OSError as error:
        raise SkerryError(f"Cannot listen on {address} (--http): {error.strerror}.") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
