"""`skerry launch`: turns the flags into a request, and hands it to a scheduler."""

import dataclasses
import functools
import logging
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from skerry.cli.plan import summary
from skerry.common import documents
from skerry.common.config import destinations
from skerry.common.config.recipe import Recipe
from skerry.common.errors import RetryableError, SkerryError
from skerry.deploy import registry
from skerry.deploy.pricing import prices
from skerry.deploy.pricing.gpus import Machines, parse_machines
from skerry.deploy.pricing.meter import Rates
from skerry.deploy.registry import Launched
from skerry.deploy.request import Request, new_id
from skerry.deploy.schedulers import SCHEDULERS, interface, skypilot
from skerry.learner.script import environment
from .flags import Asked, LaunchFlags
from .forwarding import secrets_for
from .quote import MachineSizes, Quote, overhead

log = logging.getLogger(__name__)

_CPU_DOLLARS = 0.1
"""An hour of one rank without a GPU, which SkyPilot's list of accelerators lacks."""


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
        learners = [parse_machines(text) for text in flags.gpus]
        learners = [learner.spread(flags.gpus_per_node or learner.count) for learner in learners]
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
        if not run.notes_file.exists() or not (run.mirror or run.run_dir):
            raise SkerryError(f"{run.name} was launched without a mirror, and cannot be resumed.")
        asked = documents.parse(Asked, run.notes_file.read_bytes(), run.notes_file)
        if fixed := changes.keys() & {"name", "run_dir", "no_mirror"}:
            raise SkerryError(f"--resume keeps the run's --{fixed.pop().replace('_', '-')}.")
        if "slurm" in ({changes.get("on", run.engine)} ^ {run.engine}):
            raise SkerryError("--resume cannot move a run to or from Slurm. See `skerry restore`.")
        fleet: dict[str, Any] = {"gpus": (), "budget": None}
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
        if self._flags.prices:
            return prices.read_prices(self._flags.prices)
        try:
            return skypilot.catalog() if self._flags.on == "skypilot" and not self._is_dry else []
        except RetryableError as error:
            if self._flags.budget or self._flags.max_dollars:
                raise
            log.warning("No dollars will be shown. %s", error)
            return []

    def _best_fleet(self, dollars: float) -> list[Machines]:
        assert self._quote is not None
        if self._is_dry and not self._flags.prices:
            raise SkerryError("A dry run contacts nothing, so its --budget needs --prices.")
        clouds = {str(offer.machines.cloud) for offer in self._offers}
        clouds = clouds if self._flags.prices else skypilot.usable(clouds)
        offers = [offer for offer in self._offers if offer.machines.cloud in clouds]
        return self._quote.best_fleet(dollars, offers, self._flags.max_learners)

    def _rates(self, request: Request) -> Rates | None:
        flags, learners = self._flags, {}
        is_rented = flags.on == "skypilot"
        for name, machines in request.named_learners.items():
            price = prices.price_of(machines, self._offers)
            if price is None and is_rented and not machines.gpus:
                price = _CPU_DOLLARS * machines.nodes * machines.count
            if price is None and flags.max_dollars:
                raise SkerryError(
                    f"--max-dollars needs the price of {machines}. Give it in --prices."
                )
            if price is None:
                if self._offers:
                    log.warning("No price is known for %s, so no dollars will be shown.", machines)
                return None
            learners[name] = price
        head = overhead(request.head_memory_gb)
        return Rates(learners, head, flags.egress_price) if is_rented else Rates(learners)

    def _require_room(self, spent: float) -> None:
        rates, limit = self.request.rates, self.request.max_dollars
        if rates and limit and limit <= spent + rates.reserve:
            raise SkerryError(
                f"--max-dollars must be above ${spent + rates.reserve:,.2f}: about ${spent:,.2f} "
                f"is spent, and ${rates.reserve:,.2f} is kept for the export and the end."
            )

    def _request(self, learners: Sequence[Machines], quote: Quote | None) -> Request:
        flags, recipe, run_dir = self._flags, self._recipe, None
        if flags.on == "slurm":
            folder = Path("runs") / re.sub(r"^\.|/", "_", flags.name)
            run_dir = (flags.run_dir or folder).expanduser().absolute()
        if not (output := flags.output or (run_dir and str(run_dir / "export"))):
            raise SkerryError("Give --output: a bucket URL or hf://OWNER/NAME for the model.")
        named = recipe.log.model_copy(update={"name": recipe.log.name or flags.name})
        sizes = quote.sizes(learners, flags.merge) if quote else MachineSizes()
        request = Request(
            name=flags.name,
            id=new_id(flags.name),
            recipe=recipe.model_copy(update={"log": named}),
            learners=tuple(learners),
            output=output if "://" in output else str(Path(output).expanduser().absolute()),
            merge=flags.merge,
            trust_remote_code=flags.trust,
            give_up_hours=flags.give_up_hours,
            head_memory_gb=sizes.head_memory_gb,
            head_disk_gb=sizes.head_disk_gb,
            learner_disk_gb=sizes.learner_disk_gb,
            secrets=self._secrets,
            head=flags.head and flags.head.replace("@", "/"),
            image=flags.image,
            head_image=flags.head_image,
            namespace=flags.namespace,
            node_selector=dict(selector.split("=", 1) for selector in flags.node_selector),
            tolerations=tuple(flags.toleration),
            pull_secrets=tuple(flags.pull_secret),
            service_account=flags.service_account,
            run_dir=run_dir,
            sbatch=tuple(flags.sbatch),
            head_sbatch=tuple(flags.head_sbatch),
            max_dollars=flags.max_dollars,
            restores=bool(self._resumed) and not run_dir,
        )
        if recipe.mirror.url or flags.no_mirror or run_dir or output.startswith("hf://"):
            return request
        # Beside the model, since it holds the data and the run's keys, and the model may be shared.
        is_bucket = "/" not in output.partition("://")[2].rstrip("/")
        folder_name = "/.skerry-mirror" if is_bucket else "-mirror"
        return _mirrored(request, f"{output.rstrip('/')}{folder_name}/{request.id}")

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
            interface.require_new(self.request.name)
        self._scheduler.require_tools()
        self._scheduler.require_features(self.request)
        confirm(yes or self._flags.budget is None)
        destinations.require_usable(self.request.output)
        request = self._with_usable_mirror()
        if earlier:
            SCHEDULERS[earlier.engine].tear_down(earlier)
        price_file = self._flags.prices and self._flags.prices.absolute()
        flags = dataclasses.replace(
            self._flags, output=request.output, run_dir=request.run_dir, prices=price_file
        )
        asked = Asked(flags, request.recipe, self._quote.size if self._quote else None)
        run = interface.launch(self._scheduler, request, documents.dump(asked))
        if earlier:
            earlier.forget()
        name = shlex.quote(request.name)
        print(f"Launched. The model will go to {request.output}")
        if not (run.mirror or run.run_dir):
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
                return _mirrored(self.request, None)
        return self.request

    def _require_resumable(self, earlier: Launched) -> None:
        from skerry.syncer.mirror import restore

        if SCHEDULERS[earlier.engine].outcome(earlier) is None:
            raise SkerryError(f"The head of {earlier.name} is still up, or starting.")
        if self.request.restores and earlier.mirror:
            status = restore.status_of(earlier.mirror)
            if status.progress < 1:
                self._require_room(status.dollars.spent if status.dollars else 0.0)
            print(f"Resuming from global step {status.global_step:,}.")


def _mirrored(request: Request, url: str | None) -> Request:
    mirror = request.recipe.mirror.model_copy(update={"url": url})
    return dataclasses.replace(request, recipe=request.recipe.model_copy(update={"mirror": mirror}))
