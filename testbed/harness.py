"""Real processes for tests and benchmarks. All their traffic stays on loopback."""

import contextlib
import json
import os
import queue
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import yaml

from skerry.cli.watch import admin
from skerry.common.config.run_dir import RunDir
from skerry.common.process.hardware import LOCAL_RENDEZVOUS
from skerry.common.protocol.join import load_join

SKERRY = [sys.executable, "-m", "skerry.cli"]
LEARNER = [sys.executable, "-m", "skerry.learner"]
TOY = Path(__file__).with_name("toy.py")
HOSTILE = """it's "a" $HOME $(touch expanded) `touch expanded` %j"""
"""A name for runs and folders, which no script may read as anything but text."""
KEEP_ALL = {"keep": 10**6}
"""Snapshots for a test that returns to one: how many rounds pass first depends on the machine."""
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "COLUMNS": "200",
    "SKERRY_METADATA_URL": "off",
    # torchrun would ask the name server what 127.0.0.1 is called.
    "RES_OPTIONS": "attempts:0",
}
_PARTS_IN_FLIGHT = 64


def torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, *LOCAL_RENDEZVOUS]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def run(*command, env=None, **options):
    return subprocess.run(
        [str(part) for part in command],
        env=os.environ | ENVIRONMENT | (env or {}),
        capture_output=True,
        text=True,
        check=False,
        **options,
    )


def call(*command, code=0, **options):
    """Run a command to its end, and return what it printed."""
    result = run(*command, **options)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout if code == 0 else result.stderr


def refusal(*command, code=2, **options):
    """The message of a command that must fail without a traceback."""
    message = call(*command, code=code, **options)
    assert "Traceback" not in message and len(message) < 1000, message
    return message


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Process:
    def __init__(self, command, log, env=None):
        self.log = log
        with log.open("ab") as file:
            self._popen = subprocess.Popen(
                [str(part) for part in command],
                env=os.environ | ENVIRONMENT | (env or {}),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.pid, self.poll, self.wait = self._popen.pid, self._popen.poll, self._popen.wait

    def family(self):
        with contextlib.suppress(psutil.Error):
            if self.poll() is None:
                return [process := psutil.Process(self.pid), *process.children(recursive=True)]
        return []

    def signal(self, number, family=False):
        for process in self.family()[: None if family else 1]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL, family=True)
        self.wait()

    def succeeds(self, seconds=300):
        assert self.wait(seconds) == 0, self.log.read_text()


class Cluster(contextlib.ExitStack):
    """A syncer and its learners in one folder. Leaving the block kills them all."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.directory = folder, RunDir(folder / "run")
        self.recipe, self.join = folder / "recipe.yaml", self.directory.join_file
        self.syncer = None

    def spawn(self, name, command, env=None):
        process = Process(command, self.folder / f"{name}.log", env)
        self.callback(process.kill)
        return process

    def machine(self):
        """The prefix of a command in a new network namespace that has only loopback.

        None where this user cannot make one.
        """
        name = f"skerry-{secrets.token_hex(4)}"
        if os.geteuid() or not shutil.which("ip") or run("ip", "netns", "add", name).returncode:
            return None
        self.callback(call, "ip", "netns", "delete", name)
        prefix = ["ip", "netns", "exec", name]
        call(*prefix, "ip", "link", "set", "lo", "up")
        return prefix

    def write_recipe(self, **sections):
        custom = {} if "model" in sections else {"task": "custom", "train": {"max_tokens": 10**12}}
        self.recipe.write_text(yaml.safe_dump(custom | sections))

    @property
    def syncer_command(self):
        return [*SKERRY, "syncer", self.recipe, "--run-dir", self.directory.path]

    def start(self, *flags, prefix=(), **sections):
        if sections or not self.recipe.exists():
            self.write_recipe(**sections)
        log = self.folder / "syncer.log"
        starts = log.read_text().count("Listening") if log.exists() else 0
        self.syncer = self.spawn("syncer", [*prefix, *self.syncer_command, *flags])
        wait_for(lambda: log.read_text().count("Listening") > starts or self.syncer.poll())
        assert self.syncer.poll() is None, log.read_text()
        return self

    def learner(self, name, *flags, ranks=0, env=None):
        launcher = [*torchrun(ranks), "-m", "skerry.learner"] if ranks else LEARNER
        return self.spawn(name, [*launcher, "--join", self.join, "--name", name, *flags], env)

    def toy(self, name, *flags, ranks=0, prefix=()):
        launcher = torchrun(ranks) if ranks else [sys.executable]
        return self.spawn(
            re.sub(r"\W", "-", name), [*prefix, *launcher, TOY, self.join, name, *flags]
        )

    @property
    def address(self):
        return load_join(self.join).address

    def status(self):
        return admin.status_of(self.directory).as_dict()

    def state_of(self, name):
        return next((it for it in self.status()["learners"] if it["name"] == name), {})

    def events(self, kind):
        text = self.directory.events_file.read_text() if self.directory.events_file.exists() else ""
        lines = (json.loads(line) for line in text.split("\n")[:-1])
        return [line for line in lines if line["event"] == kind]

    def await_rounds(self, count, pushed_by=None):
        """Wait for `count` more rounds."""

        def so_far():
            names = ([push["name"] for push in it["pushes"]] for it in self.events("round"))
            return sum(pushed_by is None or pushed_by in pushers for pushers in names)

        target = so_far() + count
        wait_for(lambda: so_far() >= target)


class Proxy:
    """A TCP relay that counts bytes, and can delay, cut or swallow them."""

    def __init__(self, address):
        self._target = address.rpartition(":")[0], int(address.rpartition(":")[2])
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self._sockets[0].getsockname()[1]}"
        self.bytes = {"up": 0, "down": 0}
        self.cut_after = None
        """Once this much has come down, connections are closed."""
        self.delay = 0.0
        """Seconds each way."""
        self.flowing = {"up": threading.Event(), "down": threading.Event()}
        self.flow(True)
        threading.Thread(target=self._accept, daemon=True).start()

    def flow(self, on, directions=("up", "down")):
        for direction in directions:
            self.flowing[direction].set() if on else self.flowing[direction].clear()

    @property
    def connections(self):
        return len(self._sockets) // 2

    def cut_all(self):
        self._shut(*self._sockets[1:])

    def close(self):
        self._shut(*self._sockets)
        self.flow(True)
        for one in self._sockets:
            one.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._sockets[0].accept()
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._sockets += near, far
                for one in (near, far):
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for route in ((near, far, "up"), (far, near, "down")):
                    threading.Thread(target=self._relay, args=route, daemon=True).start()

    def _relay(self, source, target, direction):
        with contextlib.suppress(OSError):
            for data in self._delayed(source):
                self.flowing[direction].wait()
                if self.cut_after is not None and self.bytes["down"] > self.cut_after:
                    break
                self.bytes[direction] += len(data)
                target.sendall(data)
        self.flowing[direction].wait()
        self._shut(source, target)

    def _delayed(self, source):
        """What arrives, each part `delay` later. It reads only so far ahead."""
        arrived = queue.Queue(_PARTS_IN_FLIGHT)

        def read():
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    arrived.put((time.monotonic() + self.delay, data))
            arrived.put(None)

        threading.Thread(target=read, daemon=True).start()
        for due, data in iter(arrived.get, None):
            time.sleep(max(0.0, due - time.monotonic()))
            yield data

    @staticmethod
    def _shut(*sockets):
        for one in sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
