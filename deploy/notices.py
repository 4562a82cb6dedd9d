"""Watches a cloud's metadata service for the notice that this spot machine will be taken."""

import contextlib
import http.client
import json
import os
import threading
import time
import urllib.request
from collections.abc import Callable

ADDRESS_VARIABLE = "SKERRY_METADATA_URL"
"""In place of the clouds' usual address, or `off`."""

_POLL_SECONDS = 2.0

Ask = Callable[[str, str, dict[str, str]], str]
"""Takes a method, a path and headers."""


def _on_aws(ask: Ask) -> bool:
    """The path is missing until there is a notice."""
    token = ask("PUT", "/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
    headers = {"X-aws-ec2-metadata-token": token}
    return "action" in json.loads(ask("GET", "/latest/meta-data/spot/instance-action", headers))


def _on_gcp(ask: Ask) -> bool:
    headers = {"Metadata-Flavor": "Google"}
    return ask("GET", "/computeMetadata/v1/instance/preempted", headers).strip() == "TRUE"


def _on_azure(ask: Ask) -> bool:
    """The events are those of a whole group of machines."""
    headers, path = {"Metadata": "true"}, "/metadata/instance/compute/name"
    listed = json.loads(ask("GET", "/metadata/scheduledevents?api-version=2020-07-01", headers))
    events = [it for it in listed["Events"] if it["EventType"] == "Preempt"]
    name = events and ask("GET", f"{path}?api-version=2021-02-01&format=text", headers)
    return any(name in it["Resources"] for it in events)


CLOUDS = {"aws": _on_aws, "gcp": _on_gcp, "azure": _on_azure}


def watch(cloud: str, notify: Callable[[], object]) -> None:
    """Calls `notify` once, from a thread of its own."""
    address = os.environ.get(ADDRESS_VARIABLE, "http://169.254.169.254")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(method: str, path: str, headers: dict[str, str]) -> str:
        request = urllib.request.Request(address + path, None, headers, method=method)
        with opener.open(request, timeout=_POLL_SECONDS) as answer:
            return str(answer.read().decode())

    def poll() -> None:
        while True:
            with contextlib.suppress(
                OSError, ValueError, KeyError, TypeError, http.client.HTTPException
            ):
                if CLOUDS[cloud](ask):
                    break
            time.sleep(_POLL_SECONDS)
        notify()

    if address != "off":
        threading.Thread(target=poll, daemon=True).start()
