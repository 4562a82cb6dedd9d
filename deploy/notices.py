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
"""Names another address for the metadata service, or turns the watch `off`."""

_POLL_SECONDS = 2.0

Ask = Callable[[str, str, dict[str, str]], str]
"""Takes a method, a path and headers."""


def _on_aws(ask: Ask) -> bool:
    """Whether there is a notice. Until there is one, the path is missing and this raises."""
    token = ask("PUT", "/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
    headers = {"X-aws-ec2-metadata-token": token}
    return "action" in json.loads(ask("GET", "/latest/meta-data/spot/instance-action", headers))


def _on_gcp(ask: Ask) -> bool:
    headers = {"Metadata-Flavor": "Google"}
    return ask("GET", "/computeMetadata/v1/instance/preempted", headers).strip() == "TRUE"


def _on_azure(ask: Ask) -> bool:
    """Whether there is a notice for this machine. The events are those of its whole group."""
    headers, path = {"Metadata": "true"}, "/metadata/instance/compute/name"
    listed = json.loads(ask("GET", "/metadata/scheduledevents?api-version=2020-07-01", headers))
    events = [event for event in listed["Events"] if event["EventType"] == "Preempt"]
    name = events and ask("GET", f"{path}?api-version=2021-02-01&format=text", headers)
    return any(name in event["Resources"] for event in events)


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
