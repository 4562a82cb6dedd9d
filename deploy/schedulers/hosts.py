"""Runs commands in a job's folder, on this machine or through the user's own ssh."""

import contextlib
import json
import shlex
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from skerry.common.errors import SkerryError, printable
from skerry.deploy import keeper
from skerry.deploy.registry import Placement
from .interface import UnreachableError, installed

_SSH_FAILED = 255
_OPTIONS = (
    "BatchMode=yes",  # An unknown host key is then refused, and never accepted.
    *("ConnectTimeout=20", "ServerAliveInterval=5", "ServerAliveCountMax=4"),
    *("RequestTTY=no", "RemoteCommand=none", "ForwardAgent=no", "ForwardX11=no"),
)
_OWN_OUTPUT = "--skerry--"
"""A login script may print something first. A command's own output follows this line."""


def ssh_command(place: Placement, *options: str) -> list[str]:
    """The command up to the host's name. `options` are further flags of ssh."""
    config = ["-F", place.ssh_config] if place.ssh_config else []
    return [
        "ssh",
        *config,
        *(f"-o{option}" for option in _OPTIONS),
        *options,
        "--",
        str(place.host),
    ]


def _path(path: str) -> str:
    """A path for a script, in which only a leading `~/` means anything."""
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)


class Host:
    def __init__(self, place: Placement) -> None:
        self.place, self.name = place, place.host or "this machine"
        self._folder = shlex.quote(place.folder)

    def _command(self, script: str) -> list[str]:
        script = f"set -e; umask 077; echo {_OWN_OUTPUT}; {script}"
        if self.place.host is None:
            return ["bash", "-c", script]
        # The login shell may be any, so it only starts bash.
        return [
            *ssh_command(self.place, "-oClearAllForwardings=yes"),
            f"bash -c {shlex.quote(script)}",
        ]

    @contextlib.contextmanager
    def _running(self, script: str, given: IO[bytes] | bytes = b"") -> Iterator[IO[bytes]]:
        """Yields the script's output. Raises at the end of the block if the script has failed."""
        command = self._command(script)
        with tempfile.TemporaryFile() as errors, contextlib.ExitStack() as stack:
            source = subprocess.PIPE if isinstance(given, bytes) else given
            with installed(command[0]):
                process = subprocess.Popen(
                    command, stdin=source, stdout=subprocess.PIPE, stderr=errors
                )
            stack.enter_context(process)
            if process.stdin and isinstance(given, bytes):
                with contextlib.suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(given)
            assert process.stdout is not None
            stack.callback(process.terminate)
            has_begun = any(line.strip().endswith(_OWN_OUTPUT.encode()) for line in process.stdout)
            with contextlib.suppress(tarfile.ReadError):  # The script's own error says more.
                yield process.stdout
            process.stdout.read()
            if code := process.wait():
                errors.seek(0)
                raise self._failure(code, has_begun, errors.read().decode(errors="replace"))

    def _failure(self, code: int, has_begun: bool, errors: str) -> SkerryError:
        cause = printable(" ".join(errors.split())[-400:].rpartition("error: ")[2])
        if code != _SSH_FAILED or self.place.host is None:
            return SkerryError(f"{self.name}: {cause or f'a command ended with code {code}.'}")
        advice = "" if has_begun else f" `ssh {self.name}` must work with no question."
        return UnreachableError(f"Cannot reach {self.name}: {cause}{advice}")

    def run(self, script: str, given: IO[bytes] | bytes = b"") -> str:
        with self._running(script, given) as output:
            found = output.read()
        return found.decode(errors="replace").strip()

    def absolute(self, folder: str) -> str:
        """Makes the folder, and returns its whole path."""
        return self.run(f"mkdir -p -- {_path(folder)}; cd -- {_path(folder)}; pwd")

    def read(self, path: str) -> str:
        """Empty if there is no such file."""
        return self.run(f"[ ! -e {_path(path)} ] || cat -- {_path(path)}")

    def delete(self, path: str) -> None:
        self.run(f"rm -rf -- {_path(path)}")

    def send(self, source: Path, target: str) -> None:
        """Copies a folder's content."""
        packing = ["tar", "-c", "-C", str(source), "."]
        with installed("tar"), subprocess.Popen(packing, stdout=subprocess.PIPE) as tar:
            assert tar.stdout is not None
            self.run(f"mkdir -p {_path(target)}; tar -xo -C {_path(target)}", tar.stdout)

    def fetch(self, source: str, target: Path) -> None:
        with (
            self._running(f"tar -c -C {_path(source)} .") as output,
            tarfile.open(fileobj=output, mode="r|") as archive,
        ):
            archive.extractall(target, filter="data")

    def install(self, build: Path, python: str | None, backend: str, has_script: bool) -> None:
        """Leaves a program called `python` in the job's folder, which runs this build of Skerry."""
        self.send(build, f"{self.place.folder}/build")
        if python is None:
            more = " script" if has_script else ""
            setup = f"SKERRY_OWN_MACHINE=1 bash build/setup.sh {backend}{more} >&2"
            start = 'exec "$here/venv/bin/python" "$@"'
        else:
            setup = f"{_path(python)} -m zipfile -e build/skerry-*.whl lib"
            start = f'PYTHONPATH="$here/lib${{PYTHONPATH:+:$PYTHONPATH}}" exec {_path(python)} "$@"'
        program = f'#!/usr/bin/env bash\nhere=$(cd "$(dirname "$0")" && pwd)\n{start}\n'
        self.run(f"cd {self._folder}; cat >python; chmod +x python; {setup}", program.encode())

    def _python(self, *arguments: str) -> str:
        python = "./python" if self.place.host else shlex.quote(sys.executable)
        return f"cd {self._folder}; {python} {shlex.join(arguments)}"

    def ask(self, request: str, question: object = None) -> Any:
        """Asks `keeper.py` there."""
        script = self._python("-m", "skerry.deploy.keeper", request)
        return json.loads(self.run(script, json.dumps(question).encode()).splitlines()[-1])

    def require_sound(self) -> None:
        """Runs the doctor's quick checks."""
        doctor = self._python("-m", "skerry.cli", "doctor", "--quick", "--json")
        rows = json.loads(self.run(f"{doctor} || [ $? = 2 ]"))["checks"]
        for row in (row for row in rows if row["result"] == "failed"):
            raise SkerryError(
                f"{self.name} fails the check `{row['check']}` on its {row['device']}: "
                f"{row['detail']} {row['cure']}"
            )

    def state(self) -> keeper.State:
        if self.place.host is None:
            return keeper.state(Path(self.place.folder))
        asking = self._python("-m", "skerry.deploy.keeper", "state")
        found = self.run(f"[ -e {self._folder}/lock ] || exit 0; {asking}", b"null")
        return keeper.State(**json.loads(found.splitlines()[-1])) if found else keeper.State(False)

    def stop(self) -> None:
        stopping = self._python("-m", "skerry.deploy.keeper", "stop")
        self.run(f"[ -e {self._folder}/lock ] || exit 0; {stopping}", b"null")

    def remove(self) -> None:
        """Stops the job, and deletes its folder."""
        self.stop()
        self.delete(self.place.folder)

    def print_log(self, follow: bool) -> None:
        tail = f"exec tail {'-F ' if follow else ''}-n +1 {self._folder}/{keeper.LOG}"
        with self._running(tail) as output:
            for line in output:
                print(printable(line.decode(errors="replace")), end="", flush=True)

    def known_address(self) -> list[str]:
        """The name or address that ssh's config gives for the host."""
        if self.place.host is None:
            return []
        config = subprocess.run(
            ssh_command(self.place, "-G"), capture_output=True, text=True, check=False
        )
        settings = (line.partition(" ") for line in config.stdout.splitlines())
        return [value for key, _, value in settings if key == "hostname" and ":" not in value]
