"""`skerry doctor`: runs on each local GPU, or else the CPU, what a learner will run there."""

import json
import math
import platform
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from skerry.cli.watch import admin
from skerry.common.config.run_dir import RunDir
from skerry.common.process import hardware
from skerry.common.process.supervisor import Child, Supervisor
from skerry.common.tensors import thread_pool
from . import samples

# Together they stay under five minutes, whatever hangs.
_ALONE_SECONDS, _FLEET_SECONDS, _RANKS_SECONDS = 80, 120, 70
_ALONE, _RANKS = ("device", "codecs", "gradient", "memory"), ("all-reduce", "sharding")
_QUICK = "device", "codecs"
_PACKAGES = "skerry", "torch", "transformers", "peft", "grpcio", "numba"
_REPORT = "Please report it, with the output of `skerry doctor --json`."
_CURES = {
    "device": "Check `nvidia-smi`, and install the build of torch that fits the driver and card.",
    "codecs": f"Do not train on this card, which would drift from the rest of a fleet. {_REPORT}",
    "gradient": f"Try data.packing: false, and then model.dtype: float32. {_REPORT}",
    "memory": "End other processes on the card, or set train.micro_batch_size yourself.",
    "fleet": "It needs ports on loopback, room in the temporary folder, and a free card.",
    "all-reduce": "See what NCCL_DEBUG=INFO says, try NCCL_P2P_DISABLE=1, and give a container "
    "1 GB of /dev/shm.",
    "sharding": f"Set train.shard: ddp. {_REPORT}",
}


@dataclass(frozen=True)
class Row:
    device: str
    check: str
    result: Literal["passed", "failed", "skipped"]
    detail: str
    cure: str | None = None
    log: str | None = None
    """The end of the log, if the check failed."""

    def __str__(self) -> str:
        head = f"{self.device:<8} {self.check:<11} {self.result:<8} "
        cure = textwrap.indent(f"\n{self.cure}", " " * len(head)) if self.cure else ""
        return head + self.detail + cure


class Doctor:
    def __init__(self, folder: Path, show: Callable[[Row], object]) -> None:
        self._folder, self._show = folder, show
        self._recipe = samples.write_tiny_recipe(folder)
        self._gpus = hardware.visible_gpus()
        self._cards = {f"GPU {index}": gpu for index, gpu in enumerate(self._gpus)} or {"CPU": ""}
        self.rows: list[Row] = []

    def run(self, is_quick: bool = False) -> None:
        """Runs the checks, on all cards side by side."""
        first = _QUICK if is_quick else _ALONE
        module, recipe = "skerry.learner.checks", str(self._recipe)
        checks = "-m", module, recipe
        alone = {name: [sys.executable, *checks, self._out(name), *first] for name in self._cards}
        for name, child in self._children("checks", alone, _ALONE_SECONDS).items():
            self._read(name, child, first)
        if is_quick:
            return
        sound = [row.device for row in self.rows if (row.check, row.result) == ("device", "passed")]
        run = *hardware.SKERRY, "run", recipe, "--learners=2"
        fleets = {name: [*run, f"--run-dir={self._folder / name}"] for name in sound}
        for name, child in self._children("fleet", fleets, _FLEET_SECONDS).items():
            self._judge_fleet(name, child)
        if len(self._gpus) == 1 or len(sound) < len(self._cards):
            for check in _RANKS:
                self._add(Row("all", check, "skipped", "it needs two GPUs or more, all sound"))
            return
        torchrun = hardware.torchrun(len(self._gpus) or 2, module)
        together = {"all": [*torchrun, recipe, self._out("all"), *_RANKS]}
        self._read("all", self._children("ranks", together, _RANKS_SECONDS)["all"], _RANKS)

    def _out(self, device: str) -> str:
        return str(self._folder / f"{device}.jsonl")

    def _children(
        self, kind: str, commands: dict[str, list[str]], seconds: float
    ) -> dict[str, Child]:
        """Runs the commands side by side. Those still running after `seconds` are killed."""
        children, deadline = {}, time.monotonic() + seconds
        threads = max(1, thread_pool.usable() // (2 * len(self._cards)))
        with Supervisor(self._folder) as supervisor:
            for name, command in commands.items():
                environment = {
                    "CUDA_VISIBLE_DEVICES": self._cards.get(name, ",".join(self._gpus)),
                    "OMP_NUM_THREADS": str(threads),
                    "HF_HUB_OFFLINE": "1",
                    "SKERRY_CACHE": str(self._folder / "cache"),
                }
                children[name] = child = supervisor.add(f"{kind} {name}", command, **environment)
                supervisor.callback(child.kill)
                child.start()
            while time.monotonic() < deadline and None in [
                child.poll() for child in children.values()
            ]:
                time.sleep(0.1)
        return children

    def _read(self, device: str, child: Child, checks: Sequence[str]) -> None:
        path = Path(self._out(device))
        lines = path.read_text().splitlines() if path.exists() else []
        for index, check in enumerate(checks):
            if index > len(lines):
                self._add(Row(device, check, "skipped", f"{checks[len(lines)]} did not end"))
                continue
            passed, detail = json.loads(lines[index]) if index < len(lines) else (False, None)
            self._judge(device, check, child, passed, detail)

    def _judge_fleet(self, device: str, child: Child) -> None:
        if child.poll():
            self._judge(device, "fleet", child, False, None)
            return
        status = admin.status_of(RunDir(self._folder / device))
        before = after = math.nan
        if held_out := status.held_out:
            before, after = held_out.base_loss or math.nan, held_out.loss or math.nan
        merged, total = status.rows.merged, status.rows.total
        detail = (
            f"2 learners merged {merged} of {total} rows, held-out loss {before:.2f} to {after:.2f}"
        )
        self._judge(device, "fleet", child, merged == total and after < 0.95 * before, detail)

    def _judge(
        self, device: str, check: str, child: Child, passed: bool, detail: str | None
    ) -> None:
        """Adds the check's row. `detail` is None if the child ended before it could report."""
        if passed:
            self._add(Row(device, check, "passed", detail or ""))
            return
        log = child.log.read_text(errors="replace").strip()[-4000:] if child.log else ""
        errors = [line for line in log.splitlines() if "error:" in line.lower()]
        cause = errors[-1] if errors else f"It crashed or hung, and ended with code {child.poll()}."
        self._add(
            Row(
                device, check, "failed", detail or cause.removeprefix("error: "), _CURES[check], log
            )
        )

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        self._show(row)


def doctor(as_json: bool, is_quick: bool = False) -> bool:
    """Whether every check passed."""
    began = time.monotonic()
    versions = {name: metadata.version(name) for name in _PACKAGES} | {
        "python": platform.python_version(),
        "system": platform.platform(),
        "driver": hardware.driver_version() or "none",
    }
    if not as_json:
        print(", ".join(f"{name} {version}" for name, version in versions.items()), flush=True)
    with tempfile.TemporaryDirectory(prefix="skerry-") as scratch:
        visit = Doctor(Path(scratch), lambda row: as_json or print(row, flush=True))
        visit.run(is_quick)
    failures = sum(row.result == "failed" for row in visit.rows)
    seconds = round(time.monotonic() - began)
    if as_json:
        rows = [vars(row) for row in visit.rows]
        facts = {"passed": not failures, "seconds": seconds, "versions": versions, "checks": rows}
        print(json.dumps(facts, indent=2))
    else:
        print(f"{failures or 'None'} of the checks failed, in {seconds} s.")
    return not failures
