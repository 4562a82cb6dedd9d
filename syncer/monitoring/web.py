"""The read-only HTTP server: the dashboard, the status, metrics and probes."""

import base64
import contextlib
import hmac
import json
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from skerry.common.errors import SkerryError
from skerry.common.protocol.join import split_address
from skerry.common.protocol.proxy import is_loopback
from skerry.common.status import Status
from . import dashboard, metrics
from .history import History

DEFAULT_PORT = 7080
_TEXT = "text/plain; charset=utf-8"


@dataclass(frozen=True)
class Site:
    title: str
    token: str = field(repr=False)
    status: Callable[[], Status]
    history: History
    joining: dashboard.Joining
    ready: threading.Event = field(default_factory=threading.Event)
    """Set while learners can connect."""
    rendering: threading.Lock = field(default_factory=threading.Lock)

    def admits(self, authorization: str) -> bool:
        """A program sends the token as a Bearer, and a browser as the password."""
        scheme, _, given = authorization.encode().partition(b" ")
        if scheme.lower() == b"basic":
            with contextlib.suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        return hmac.compare_digest(given, self.token.encode())


class _Server(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, site: Site) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.site, self.is_private = site, is_loopback(host)
        super().__init__((host.strip("[]"), port), _Handler)

    def server_bind(self) -> None:
        """Skips HTTPServer's look-up of its own name, which can take seconds."""
        socketserver.TCPServer.server_bind(self)


class _Handler(BaseHTTPRequestHandler):
    timeout = 10
    server: _Server

    def do_GET(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._route(self.server.site, self.path.partition("?")[0])

    do_HEAD = do_GET

    def _route(self, site: Site, path: str) -> None:
        if path == "/healthz":
            site.status()  # It passes through the event loop, so it hangs if that does.
            self._send(HTTPStatus.OK, _TEXT, "ok\n")
        elif path == "/readyz" and site.ready.is_set():
            self._send(HTTPStatus.OK, _TEXT, "ok\n")
        elif path == "/readyz":
            self._send(HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, "The run is not open.\n")
        elif not self._is_local() and not site.admits(self.headers.get("Authorization", "")):
            advice = "Give the token in join.json, as a Bearer or as the password.\n"
            self._send(HTTPStatus.UNAUTHORIZED, _TEXT, advice)
        elif path == "/":
            nonce, is_update = secrets.token_urlsafe(), self.path.endswith("?update")
            with site.rendering:
                parts = site.title, site.status(), site.history
                page = dashboard.page(*parts, nonce, site.joining, is_update)
            self._send(HTTPStatus.OK, "text/html; charset=utf-8", page, nonce)
        elif path == "/status.json":
            self._send(HTTPStatus.OK, "application/json", json.dumps(site.status().as_dict()))
        elif path == "/metrics":
            text = metrics.exposition(site.status()).decode()
            self._send(HTTPStatus.OK, "text/plain; version=0.0.4; charset=utf-8", text)
        else:
            self._send(HTTPStatus.NOT_FOUND, _TEXT, "Try /, /status.json or /metrics.\n")

    def _is_local(self) -> bool:
        """The Host check keeps out a web page whose own name resolves to loopback."""
        with contextlib.suppress(ValueError):
            named = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            return self.server.is_private and is_loopback(named)
        return False

    def _send(self, code: HTTPStatus, kind: str, text: str, nonce: str | None = None) -> None:
        body = text.encode(errors="replace")
        policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'"
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header(
            "Content-Security-Policy", f"{policy}; script-src 'nonce-{nonce}'" if nonce else policy
        )
        if code == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="Skerry"')
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_arguments: Any) -> None:
        """Requests are not logged."""


def serve(address: str | None, site: Site) -> ThreadingHTTPServer:
    """Starts the server. With no address it is on loopback, at the usual port or a free one."""
    server = None
    if address is None:
        with contextlib.suppress(OSError):
            server = _Server("127.0.0.1", DEFAULT_PORT, site)
    address = address or "127.0.0.1:0"
    try:
        server = server or _Server(*split_address(address, "--http"), site)
    except OSError as error:
        raise SkerryError(f"Cannot listen on {address} (--http): {error.strerror}.") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
