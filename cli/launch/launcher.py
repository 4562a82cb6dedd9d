"""`skerry launch`: turns the flags into a request, and hands it to a scheduler."""

import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skerry.cli.plan import summary
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.common.protocol.join import JOIN_VARIABLE
from skerry.deploy.pricing.gpus import Machines, parse_machines
from skerry.deploy.registry import Launched
from skerry.deploy.request import Request, new_id
from skerry.deploy.schedulers import SCHEDULERS, interface
from skerry.learner.script import environment
from .quote import Quote

log = logging.getLogger(__name__)

_ONLY_WITH = {
    "skypilot": ("budget", "prices", "head"),
    "slurm": ("run_dir", "sbatch", "head_sbatch"),
    "kubernetes": ("head_image", "namespace", "node_selector"),
}


@dataclass(frozen=True)
class LaunchFlags:
    """The command's flags, as typed."""

    name: str
    on: str
    output: str | None
    gpus: Sequence[str]
    budget: float | None = None
    prices: Path | None = None
    max_learners: int = 8
    egress_price: float = 0.09
    merge: bool = False
    secrets: Sequence[str] = ()
    give_up_hours: float = 24.0
    head: str | None = None
    image: str | None = None
    head_image: str | None = None
    namespace: str | None = None
    node_selector: Sequence[str] = ()
    run_dir: Path | None = None
    gpus_per_node: int | None = None
    sbatch: Sequence[str] = ()
    head_sbatch: Sequence[str] = ()
    trust: bool = False

    def check(self) -> None:
        if not 0 < len(self.name) <= 200 or not self.name.isprintable():
            raise SkerryError("--name must be 1 to 200 printable characters.")
        if bool(self.gpus) == (self.budget is not None):
            raise SkerryError("Give --gpu for each learner, or else --budget.")
        if self.prices and self.budget is None:
            raise SkerryError("--prices goes with --budget.")
        if self.budget is not None and not 0 < self.budget < math.inf:
            raise SkerryError("--budget must be a positive number of dollars an hour.")
        for scheduler, names in _ONLY_WITH.items():
            for name in names:
                if getattr(self, name) and scheduler != self.on:
                    raise SkerryError(f"--{name.replace('_', '-')} needs --on {scheduler}.")
        if not all("=" in it for it in self.node_selector):
            raise SkerryError("--node-selector takes LABEL=VALUE.")


def confirm(yes: bool) -> None:
    if yes:
        return
    print("Launch? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SkerryError("Nothing was launched. To launch without the question, pass --yes.")


class Launcher:
    def __init__(self, recipe: Recipe, flags: LaunchFlags, is_dry: bool = False) -> None:
        flags.check()
        environment.require_startable(recipe, flags.trust)
        if recipe.script and flags.budget is not None:
            raise SkerryError("--budget cannot size the model of a script. Give --gpu.")
        if flags.on == "slurm":
            environment.require_packages(recipe)
        self._recipe, self._flags, self._is_dry = recipe, flags, is_dry
        self._scheduler = SCHEDULERS[flags.on]
        learners = [parse_machines(it) for it in flags.gpus]
        learners = [it.spread(flags.gpus_per_node or it.count) for it in learners]
        self._scheduler.check(self._request(learners, None))
        self._quote = self._estimate()
        if flags.budget is not None:
            assert self._quote is not None
            if is_dry and not flags.prices:
                raise SkerryError("A dry run contacts nothing, so its --budget needs --prices.")
            learners = self._quote.best_fleet(flags.budget, flags.prices, flags.max_learners)
        quorum = recipe.sync.quorum
        if not (1 if quorum == "all" else quorum) <= len(learners) <= recipe.sync.max_learners:
            raise SkerryError(
                "The number of learners must be from sync.quorum to sync.max_learners."
            )
        self.request = self._request(learners, self._quote)
        print(self._quote.describe(learners) if self._quote else "The head has a default size.")

    def _estimate(self) -> Quote | None:
        """Sizes the model and the data. A dry run uses only what this machine has cached."""
        flags, recipe = self._flags, self._recipe
        if recipe.script:
            return None
        try:
            size = summary.model_size(recipe, flags.trust)
        except SkerryError as error:
            if not self._is_dry or flags.budget is not None:
                raise
            log.warning("%s", error)
            return None
        places = recipe.data.places if recipe.data else ()
        # Remote data may be large, and readable only from the head.
        is_local = all(Path(it).is_absolute() for it in places)
        rows = summary.count_rows(recipe, flags.trust) if is_local and not self._is_dry else None
        return Quote(recipe, size, rows, flags.egress_price if flags.on == "skypilot" else None)

    def _request(self, learners: Sequence[Machines], quote: Quote | None) -> Request:
        flags, recipe, run_dir = self._flags, self._recipe, None
        if flags.on == "slurm":
            folder = Path("runs") / re.sub(r"^\.|/", "_", flags.name)
            run_dir = (flags.run_dir or folder).expanduser().absolute()
        if not (output := flags.output or (run_dir and str(run_dir / "export"))):
            raise SkerryError("Give --output: a bucket URL or hf://OWNER/NAME for the model.")
        named = recipe.log.model_copy(update={"name": recipe.log.name or flags.name})
        head_memory, head_disk, disk = (
            quote.sizes(learners, flags.merge) if quote else (16, 100, 256)
        )
        return Request(
            name=flags.name,
            id=new_id(flags.name),
            recipe=recipe.model_copy(update={"log": named}),
            learners=tuple(learners),
            output=output if "://" in output else str(Path(output).expanduser().absolute()),
            merge=flags.merge,
            trust_remote_code=flags.trust,
            give_up_hours=flags.give_up_hours,
            head_memory_gb=head_memory,
            head_disk_gb=head_disk,
            learner_disk_gb=disk,
            secrets=self._secrets(),
            head=flags.head and flags.head.replace("@", "/"),
            image=flags.image,
            head_image=flags.head_image,
            namespace=flags.namespace,
            node_selector=dict(it.split("=", 1) for it in flags.node_selector),
            run_dir=run_dir,
            sbatch=tuple(flags.sbatch),
            head_sbatch=tuple(flags.head_sbatch),
        )

    def _secrets(self) -> dict[str, str]:
        import huggingface_hub

        found = {"HF_TOKEN": huggingface_hub.get_token()}
        if self._recipe.log.wandb_project:
            found["WANDB_API_KEY"] = os.environ.get("WANDB_API_KEY")
        for name in self._flags.secrets:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name == JOIN_VARIABLE:
                raise SkerryError("--secret takes the name of a variable, and not its value.")
            if not os.environ.get(name):
                raise SkerryError(f"--secret {name}: that variable is not set here.")
            found[name] = os.environ[name]
        return {name: value for name, value in found.items() if value}

    def write(self, out: Path) -> None:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise SkerryError(f"{out} is not empty. Name a new folder with --out.")
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._scheduler.write(self.request, out.absolute())
        print(f"Wrote {', '.join(sorted(it.name for it in out.iterdir()))} to {out}")

    def launch(self, yes: bool) -> Launched:
        from skerry.learner.artifacts.destinations import require_usable

        request = self.request
        confirm(yes or self._flags.budget is None)
        require_usable(request.output)
        run = interface.launch(self._scheduler, request)
        name = shlex.quote(request.name)
        print(f"Launched. The model will go to {request.output}")
        print(f"  skerry status {name} --watch\n  skerry logs {name}\n  skerry down {name}")
        return run
