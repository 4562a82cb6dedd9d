"""Calls `sky_bridge.py` in SkyPilot's own Python."""

import json
import os
import shutil
import subprocess
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

from skerry.common.errors import RetryableError, SkerryError
from .interface import installed


def interpreter() -> str:
    if chosen := os.environ.get("SKERRY_SKY_PYTHON"):
        return chosen
    if (command := shutil.which("sky")) is None:
        raise SkerryError(
            "This needs SkyPilot, in an environment of its own and with your clouds' extras: "
            "`uv tool install --with pip 'skypilot[aws,gcp]'`, and then `sky check`."
        )
    return str(Path(command).resolve().with_name("python"))


def source_of(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def call(function: str, *arguments: object) -> Any:
    """Calls a function of `sky_bridge.py` by `-c`, so that its neighbours shadow no library."""
    source = source_of("sky_bridge.py")
    with tempfile.NamedTemporaryFile() as file:
        command = [interpreter(), "-c", f"import sys; del sys.path[0]\n{source}", file.name]
        with installed(command[0]), subprocess.Popen(command, stdin=subprocess.PIPE) as bridge:
            try:
                bridge.communicate(json.dumps([function, arguments]).encode())
            except KeyboardInterrupt:
                bridge.wait()  # It has had the signal too, and is cancelling its request.
                raise
        answer = json.loads(file.read() or '{"error": "it does not start. See above."}')
    if "error" in answer:
        raise RetryableError(f"SkyPilot: {answer['error']}")
    return answer["result"]
