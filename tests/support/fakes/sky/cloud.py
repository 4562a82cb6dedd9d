"""The stand-in's machines. Each is a folder under FAKE_SKY, in which its task really runs."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil

ROOT = Path(os.environ["FAKE_SKY"])
_ONLY_ON_THE_LAPTOP = "AWS_ACCESS", "AWS_SECRET", "HF_TOKEN", "WANDB_", "SKERRY_STATE", "MY_"


def spawn(name, script, home, variables=()):
    env = {key: it for key, it in os.environ.items() if not key.startswith(_ONLY_ON_THE_LAPTOP)}
    with (ROOT / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            ["bash", "-c", script],
            env=env | dict(variables) | {"HOME": str(home), "SKERRY_CACHE": f"{home}/cache"},
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    (ROOT / f"{name}.pid").write_text(f"{process.pid} {psutil.Process(process.pid).create_time()}")
    return process.pid


def start(task, name, credentials, seconds_idle):
    """A job in the region `full` waits for ever, as one does for a spot machine."""
    (home := ROOT / "machines" / name).mkdir(parents=True)
    for target, source in (task.get("file_mounts", {}) | credentials).items():
        (path := home / target.removeprefix("~/")).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, path)
    script = f"(\n{task.get('setup', ':')}\n) && (\n{task['run']}\n)"
    if not name.endswith("-head"):
        region = task["resources"]["infra"].partition("/")[2]
        script = {"full": "sleep 9999", "broken": "false"}.get(region, script)
    script += f'\necho $? > ../../{name}.exit\nsleep {seconds_idle}\ncd; rm -r "$HOME"'
    return spawn(name, script, home, task["secrets"])


def stop(name):
    with contextlib.suppress(psutil.Error, FileNotFoundError):
        pid, born = (ROOT / f"{name}.pid").read_text().split()
        if (first := psutil.Process(int(pid))).create_time() == float(born):
            for process in (first, *first.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
    shutil.rmtree(ROOT / "machines" / name, ignore_errors=True)


def stop_all():
    for path in ROOT.glob("*.pid"):
        stop(path.stem)
