"""Requeueing sbatch jobs. The nodes share this Python and the run directory with this machine."""

import contextlib
import dataclasses
import getpass
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from skerry.common.config import destinations
from skerry.common.config.recipe_file import write_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol.join import Join, load_join
from skerry.deploy.registry import Launched
from skerry.deploy.request import EXIT_FAILING, RESTARTS, Request
from .interface import HEAD, Scheduler, output_of, require_program

_WARNING_SECONDS = 120
_EXIT_DESERTED = 69


def _directive(option: str) -> str:
    """sbatch reads these lines itself, with quotes much like the shell's and no expansion."""
    if not option.isprintable() or "\\" in option or not option.startswith("-"):
        raise SkerryError(f"sbatch cannot take {option!r}: give --option=value, with no backslash.")
    name, equals, value = option.partition("=")
    if not equals or shlex.quote(value) == value:
        return f"#SBATCH {option}"
    return f'#SBATCH {name}="' + value.replace('"', '\\"') + '"'


def _script(request: Request, name: str, options: Sequence[str], command: str, last: str) -> str:
    """Slurm starts it in its spool folder, so every path is absolute."""
    assert request.run_dir is not None
    log = str(RunDir(request.run_dir).logs / f"{name}.log").replace("%", "%%")
    own = [f"--job-name={request.id}-{name}", f"--output={log}", "--open-mode=append"]
    own += [f"--chdir={request.run_dir}", "--requeue", f"--signal=B:USR1@{_WARNING_SECONDS}"]
    lines = [
        "#!/bin/bash",
        *map(_directive, [*own, *options]),
        "",
        "# Near its time limit the job goes back in the queue.",
        """trap 'scontrol requeue "$SLURM_JOB_ID"' USR1""",
        "# Slurm signals the job's steps too, and they need time to push their work.",
        "trap : TERM",
        f"{command} &",
        "step=$!",
        'while wait "$step"; code=$?; kill -0 "$step" 2>/dev/null; do :; done',
        *filter(None, [last]),
        'exit "$code"',
    ]
    return "\n".join(lines) + "\n"


def head_script(request: Request, folder: Path) -> str:
    arguments = [*request.head_arguments(), str(folder / "recipe.yaml")]
    arguments += [f"--run-dir={request.run_dir}", "--listen=0.0.0.0:0"]
    options = ["--nodes=1", "--ntasks=1", "--cpus-per-task=4", f"--mem={request.head_memory_gb}G"]
    names = " ".join(f"{request.id}-{name}" for name in request.named_learners)
    return _script(
        request,
        HEAD,
        [*options, *request.sbatch, *request.head_sbatch],
        f"srun {shlex.join([sys.executable, *arguments])}",
        f'case $code in 0 | 2) for name in {names}; do scancel --name="$name"; done ;; esac',
    )


def learner_script(request: Request, name: str) -> str:
    assert request.run_dir is not None
    machines = request.named_learners[name]
    options = [f"--nodes={machines.nodes}", "--ntasks-per-node=1"]
    kind = "" if machines.gpu.lower() == "gpu" else f"{machines.gpu}:"
    options += [f"--gres=gpu:{kind}{machines.gpus}", "--cpus-per-gpu=4"] if machines.gpus else []
    # SLURM_NODEID counts the whole allocation, of which a step may have only a part.
    arguments = request.node_arguments(name, "SLURM_PROCID", _EXIT_DESERTED)
    command = shlex.join(
        [sys.executable, *arguments, f"--join={RunDir(request.run_dir).join_file}"]
    )
    if machines.nodes > 1:
        command += ' --first-node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"'
        command += ' --port="$((20000 + SLURM_JOB_ID % 10000))"'
    step = f"srun --kill-on-bad-exit=1 {command}"
    last = [
        "# It gives up its GPUs while the head is queued, and tries others if it keeps failing.",
        "case $code in",
        f'{_EXIT_DESERTED}) [ -n "$(squeue --noheader --name={request.id}-{HEAD})" ] ;;',
        f'{EXIT_FAILING}) [ "${{SLURM_RESTART_COUNT:-0}}" -lt {RESTARTS} ] ;;',
        "*) false ;;",
        'esac && scontrol requeue "$SLURM_JOB_ID"',
    ]
    return _script(request, name, [*options, *request.sbatch], step, "\n".join(last))


class Slurm(Scheduler):
    name = "slurm"

    def require_tools(self) -> None:
        require_program("sbatch")

    def write(self, request: Request, folder: Path) -> None:
        scripts = {name: learner_script(request, name) for name in request.named_learners}
        for name, text in {HEAD: head_script(request, folder), **scripts}.items():
            (folder / f"{name}.sbatch").write_text(text)
        write_recipe(request.recipe, folder / "recipe.yaml")

    def submit(self, request: Request, run: Launched) -> None:
        assert request.run_dir is not None
        directory = RunDir(request.run_dir)
        if directory.in_use():
            raise SkerryError(f"Another Skerry process is running in {directory.path}.")
        # The nodes may not see this machine's own folders, and `skerry down` removes the run's.
        folder = directory.path / "slurm"
        for path in (folder, directory.logs):
            path.mkdir(parents=True, exist_ok=True)
        self.write(request, folder)
        directory.prices_file.unlink(missing_ok=True)  # Those of an earlier launch's learners.
        run.run_dir = str(directory.path)
        for name in (HEAD, *run.learners):
            after = [f"--dependency=after:{run.jobs[HEAD]}"] if run.jobs else []
            self._submit(run, name, folder / f"{name}.sbatch", *after)

    def add(self, request: Request, run: Launched, head: Join) -> None:
        assert request.run_dir is not None
        for name in request.named_learners:
            (script := request.run_dir / f"slurm/{name}.sbatch").write_text(
                learner_script(request, name)
            )
            self._submit(run, name, script)

    def _submit(self, run: Launched, name: str, script: Path, *flags: str) -> None:
        answer = output_of(["sbatch", "--parsable", *flags, str(script)])
        run.jobs[name] = int(answer.split()[-1].partition(";")[0])
        run.save()

    def end(self, run: Launched, learner: str) -> None:
        if number := self._queued(run).get(f"{run.id}-{learner}"):
            output_of(["scancel", number])

    @contextlib.contextmanager
    def reach(self, run: Launched) -> Iterator[Join]:
        directory = RunDir(Path(run.run_dir or run.folder))
        if not directory.join_file.exists():
            raise RetryableError(f"The head of {run.name} has not started yet.")
        address = load_join(directory.join_file).address
        yield dataclasses.replace(load_join(directory.admin_file), address=address)

    def join_of(self, run: Launched) -> Join:
        return load_join(RunDir(Path(run.run_dir or run.folder)).join_file)

    def logs(self, run: Launched, job: str, follow: bool) -> None:
        path = RunDir(Path(run.run_dir or run.folder)).logs / f"{job}.log"
        if not follow and not path.exists():
            raise RetryableError(f"The {job} of {run.name} has not started yet.")
        command = ["tail", "-F"] if follow else ["tail"]
        subprocess.run([*command, "-n", "+1", str(path)], check=False)

    def _queued(self, run: Launched) -> dict[str, str]:
        lines = output_of(["squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%i %j"])
        jobs = (line.partition(" ") for line in lines.splitlines())
        return {name: number for number, _, name in jobs if name.startswith(f"{run.id}-")}

    def outcome(self, run: Launched) -> bool | None:
        is_queued = f"{run.id}-{HEAD}" in self._queued(run)
        return None if is_queued else destinations.is_exported(run.output, run.time)

    def holds_the_only_copy(self, run: Launched) -> bool:
        """Never, since the run directory outlives the jobs."""
        return False

    def tear_down(self, run: Launched) -> None:
        if run.jobs and (queued := self._queued(run)):
            output_of(["scancel", *queued.values()])
