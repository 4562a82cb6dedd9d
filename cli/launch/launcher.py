"""`skerry launch`: turns the flags into a request, and hands it to a scheduler."""

import dataclasses
import functools
import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from skerry.cli.plan import summary
from skerry.common import documents
from skerry.common.config import destinations
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.deploy import launches, registry
from skerry.deploy.pricing import prices
from skerry.deploy.pricing.gpus import Machines
from skerry.deploy.pricing.meter import Rates
from skerry.deploy.registry import Launched
from skerry.deploy.request import Request
from skerry.deploy.schedulers import SCHEDULERS, sky_checks
from skerry.deploy.schedulers.interface import UnreachableError
from skerry.learner.script import environment
from . import requests
from .flags import Asked, LaunchFlags
from .forwarding import secrets_for
from .quote import Quote, overhead

log = logging.getLogger(__name__)


def confirm(yes: bool) -> None:
    if yes:
        return
    print("Launch? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SkerryError("Nothing was launched. To launch without the question, pass --yes.")


class Resumed(NamedTuple):
    """An earlier launch, whose head is replaced."""

    run: Launched
    asked: Asked


class Launcher:
    def __init__(
        self,
        recipe: Recipe,
        flags: LaunchFlags,
        is_dry: bool = False,
        resumed: Resumed | None = None,
    ) -> None:
        flags.check()
        environment.require_startable(recipe, flags.trust)
        if recipe.kind.has_own_loop and flags.budget is not None:
            raise SkerryError("--budget cannot size the model of a script. Give --gpu.")
        if flags.on == "slurm":
            environment.require_packages(recipe)
        self._recipe, self._flags, self._is_dry, self._resumed = recipe, flags, is_dry, resumed
        self._scheduler, self._secrets = SCHEDULERS[flags.on], secrets_for(recipe, flags)
        learners = flags.machines()
        self._scheduler.check(self._request(learners, None))
        self._quote = self._estimate()
        if flags.budget is not None:
            learners = self._best_fleet(flags.budget)
        quorum = recipe.sync.quorum
        if not (1 if quorum == "all" else quorum) <= len(learners) <= recipe.sync.max_learners:
            raise SkerryError(
                "The number of learners must be from sync.quorum to sync.max_learners."
            )
        request = self._request(learners, self._quote)
        self.request = dataclasses.replace(request, rates=(rates := self._rates(request)))
        self._require_room(0.0)
        print(
            self._quote.describe(learners, rates) if self._quote else "The head has a default size."
        )

    @classmethod
    def resuming(cls, name: str, changes: dict[str, Any], is_dry: bool) -> Self:
        """Builds a launcher from an earlier launch's flags, with `changes` in place of some."""
        run = registry.require(name)
        if not run.notes_file.exists() or not run.can_resume:
            raise SkerryError(f"{run.name} was launched without a mirror, and cannot be resumed.")
        asked = documents.parse(Asked, run.notes_file.read_bytes(), run.notes_file)
        if fixed := changes.keys() & {"name", "run_dir", "no_mirror"}:
            raise SkerryError(f"--resume keeps the run's --{fixed.pop().replace('_', '-')}.")
        if ({changes.get("on", run.engine)} ^ {run.engine}) & {"slurm", "ssh"}:
            raise SkerryError(
                "--resume cannot move a run to or from Slurm or ssh. See `skerry restore`."
            )
        if run.engine == "ssh" and changes.get("head", asked.flags.head) != asked.flags.head:
            if not run.mirror:
                raise SkerryError(f"{run.name} has no mirror, so its head cannot move.")
            changes = changes | {"run_dir": None}
        fleet: dict[str, Any] = {"gpus": (), "budget": None, "host": ()}
        changes = fleet | changes if changes.keys() & fleet else changes
        return cls(
            asked.recipe, dataclasses.replace(asked.flags, **changes), is_dry, Resumed(run, asked)
        )

    def _estimate(self) -> Quote | None:
        """Sizes the model and the data. A dry run uses only what this machine has cached."""
        flags, recipe = self._flags, self._recipe
        egress_price = flags.egress_price if flags.on == "skypilot" else None
        if self._resumed:
            known = self._resumed.asked.size
            return Quote(recipe, known, None, egress_price) if known else None
        if recipe.kind.has_own_loop:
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
        is_local = all(Path(place).is_absolute() for place in places)
        rows = summary.count_rows(recipe, flags.trust) if is_local and not self._is_dry else None
        return Quote(recipe, size, rows, egress_price)

    @functools.cached_property
    def _offers(self) -> list[prices.Offer]:
        return requests.offers(self._flags, self._is_dry)

    def _best_fleet(self, dollars: float) -> list[Machines]:
        assert self._quote is not None
        if self._is_dry and not self._flags.prices:
            raise SkerryError("A dry run contacts nothing, so its --budget needs --prices.")
        clouds = {str(offer.machines.cloud) for offer in self._offers}
        clouds = clouds if self._flags.prices else sky_checks.usable(clouds, self._flags.on_demand)
        offers = [offer for offer in self._offers if offer.machines.cloud in clouds]
        return self._quote.best_fleet(dollars, offers, self._flags.max_learners)

    def _rates(self, request: Request) -> Rates | None:
        flags, learners = self._flags, {}
        if flags.on == "ssh" and not flags.max_dollars:
            return None
        for name, machines in request.named_learners.items():
            if (price := requests.price_of(machines, flags, self._offers)) is None:
                return None
            learners[name] = price
        if flags.on != "skypilot":
            return Rates(learners)
        return Rates(learners, overhead(request.head_memory_gb), flags.egress_price)

    def _require_room(self, spent: float) -> None:
        rates, limit = self.request.rates, self.request.max_dollars
        if rates and limit and limit <= spent + rates.reserve:
            raise SkerryError(
                f"--max-dollars must be above ${spent + rates.reserve:,.2f}: about ${spent:,.2f} "
                f"is spent, and ${rates.reserve:,.2f} is kept for the export and the end."
            )

    def _request(self, learners: Sequence[Machines], quote: Quote | None) -> Request:
        request = requests.request_for(self._recipe, self._flags, learners, quote, self._secrets)
        # A run directory that outlives its head is used again, unless the head moves.
        restores = (
            self._resumed is not None and self._resumed.asked.flags.run_dir != self._flags.run_dir
        )
        restores = restores or (self._resumed is not None and request.run_dir is None)
        return dataclasses.replace(request, restores=restores)

    def write(self, out: Path) -> None:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise SkerryError(f"{out} is not empty. Name a new folder with --out.")
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._scheduler.write(self.request, out.absolute())
        print(f"Wrote {', '.join(sorted(path.name for path in out.iterdir()))} to {out}")

    def launch(self, yes: bool) -> Launched:
        earlier = self._resumed.run if self._resumed else None
        if earlier:
            self._require_resumable(earlier)
        else:
            launches.require_new(self.request.name)
        self._scheduler.require_tools()
        self.request = self._scheduler.prepared(self.request)
        confirm(yes or self._flags.budget is None)
        destinations.require_usable(self.request.output)
        request = self._with_usable_mirror()
        if earlier:
            launches.tear_down(earlier, may_leave_hosts=True)
        price_file = self._flags.prices and self._flags.prices.absolute()
        flags = dataclasses.replace(
            self._flags,
            output=request.output,
            run_dir=request.run_dir,
            prices=price_file,
            ssh_config=request.ssh_config,
        )
        asked = Asked(flags, request.recipe, self._quote.size if self._quote else None)
        run = launches.launch(self._scheduler, request, documents.dump(asked))
        if earlier:
            earlier.forget()
        name = shlex.quote(request.name)
        print(f"Launched. The model will go to {request.output}")
        if not run.can_resume:
            print("It has no mirror, so a lost head loses the run. mirror.url names a bucket.")
        print(f"  skerry status {name} --watch\n  skerry logs {name}\n  skerry down {name}")
        return run

    def _with_usable_mirror(self) -> Request:
        """Drops a default mirror that cannot be written.

        One that the recipe names is left to the head.
        """
        if (url := self.request.recipe.mirror.url) and not self._recipe.mirror.url:
            try:
                destinations.require_writable(url)
            except SkerryError as error:
                log.warning("%s", error)
                return requests.mirrored(self.request, None)
        return self.request

    def _require_resumable(self, earlier: Launched) -> None:
        from skerry.syncer.mirror import restore

        try:
            if SCHEDULERS[earlier.engine].outcome(earlier) is None:
                raise SkerryError(f"The head of {earlier.name} is still up, or starting.")
        except UnreachableError:
            if not self.request.restores:  # A restore stops the old head, should that still live.
                raise
        if self.request.restores and earlier.mirror:
            status = restore.status_of(earlier.mirror)
            if status.progress < 1:
                self._require_room(status.dollars.spent if status.dollars else 0.0)
            print(f"Resuming from global step {status.global_step:,}.")
