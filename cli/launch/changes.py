"""`skerry add` and `skerry retire`, which change the fleet of a live run."""

import contextlib
import dataclasses
import ipaddress
import logging
import time
from collections.abc import Iterator
from typing import Any

from filelock import FileLock

from skerry.cli.watch import admin
from skerry.common import documents
from skerry.common.errors import RetryableError, SkerryError, listed
from skerry.common.protocol.join import Join, split_address
from skerry.common.protocol.messages import Action, Order
from skerry.common.status import LearnerStatus
from skerry.deploy import registry
from skerry.deploy.pricing.meter import CONTROLLER
from skerry.deploy.registry import Launched, SchedulerName
from skerry.deploy.request import Request
from skerry.deploy.schedulers import SCHEDULERS
from skerry.deploy.schedulers.interface import HEAD, UnreachableError
from . import requests
from .flags import Asked, LaunchFlags
from .forwarding import secrets_for
from .quote import CONTROLLER_DOLLARS, Quote

log = logging.getLogger(__name__)

_LEAVING_SECONDS, _LEAVING_STEPS = 60.0, 3


@contextlib.contextmanager
def _changing(name: str) -> Iterator[Launched]:
    """Yields the run's record, which no other command changes meanwhile."""
    with FileLock(registry.require(name).folder / "change.lock"):
        yield registry.require(name)


def _asked(run: Launched) -> Asked:
    if not run.notes_file.exists():
        raise SkerryError(f"{run.name} was launched by a Skerry too old for this.")
    return documents.parse(Asked, run.notes_file.read_bytes(), run.notes_file)


def add(name: str, advertise: str | None, **given: Any) -> None:
    """`given` are flags of `skerry launch` that name one learner, and replace the launch's."""
    with _changing(name) as run:
        asked, status = _asked(run), admin.status_of_launched(run)
        if status.is_finished:
            raise SkerryError(f"{run.name} is finished.")
        if len(run.learners) - len(run.retired) >= asked.recipe.sync.max_learners:
            raise SkerryError(f"{run.name} is full (sync.max_learners).")
        flags = dataclasses.replace(asked.flags, gpus=(), host=(), budget=None)
        flags = dataclasses.replace(flags, **given)
        engine = _engine_for(flags, run)
        flags = dataclasses.replace(flags, on=engine)
        request, scheduler = _request(asked, flags, run), SCHEDULERS[engine]
        ((learner, machines),) = request.named_learners.items()
        head = _head_for(engine, run, advertise)
        scheduler.check(request)
        scheduler.require_tools()
        price = (
            None if machines.host else requests.price_of(machines, flags, requests.offers(flags))
        )
        if price:
            _set_price(run, learner, price, is_required=bool(flags.max_dollars))
        run.learners += (learner,)
        run.engines |= {} if engine == run.engine else {learner: engine}
        run.save()
        try:
            scheduler.add(request, run, head)
        except BaseException:
            scheduler.end(run, learner)
            run.drop(learner)
            if price:
                _set_price(run, learner, 0.0)
            raise
        if engine == "skypilot" and run.engine != engine:
            _set_price(run, CONTROLLER, CONTROLLER_DOLLARS)
        print(f"Added {learner}, on {machines}" + (f", at ${price:.2f} an hour." if price else "."))


def _engine_for(flags: LaunchFlags, run: Launched) -> SchedulerName:
    (machines,) = flags.machines()
    engine: SchedulerName = "ssh" if machines.host else "skypilot" if machines.cloud else run.engine
    if engine == "ssh" and not machines.host:
        raise SkerryError(f"--gpu {machines} needs a cloud, as in aws:{machines}.")
    if run.engine == "kubernetes" and engine != run.engine:
        raise SkerryError(f"The head of {run.name} cannot be reached from outside its cluster.")
    if flags.on_demand and engine != "skypilot" and run.engine != "skypilot":
        raise SkerryError("--on-demand is for a --gpu in a cloud.")
    return engine


def _request(asked: Asked, flags: LaunchFlags, run: Launched) -> Request:
    quote = Quote(asked.recipe, asked.size, None, None) if asked.size else None
    if flags.on != run.engine:  # These name places of the run's own scheduler.
        flags = dataclasses.replace(flags, head=None, image=None, run_dir=None)
    secrets = secrets_for(asked.recipe, dataclasses.replace(flags, head_secrets=(), output=None))
    request = requests.request_for(asked.recipe, flags, flags.machines(), quote, secrets)
    numbers = [int(name.rpartition("-")[2]) for name in run.learners]
    return dataclasses.replace(
        request, id=run.id, controller=run.controller, first_learner=max(numbers, default=-1) + 1
    )


def _head_for(engine: SchedulerName, run: Launched, advertise: str | None) -> Join:
    """The join file of a new learner. A rented one gets no tunnel, so it needs a public address."""
    join = SCHEDULERS[run.engine].join_of(run)
    if engine != "skypilot" or run.engine == engine:
        if advertise:
            raise SkerryError("--advertise is for a rented learner of a head that is not rented.")
        return join
    head = run.placements.get(HEAD)
    public = [f"{name}:{head.port}" for name in head.addresses if _is_public(name)] if head else []
    if not (address := advertise or next(iter(public), None)):
        port = head.port if head else split_address(join.address, "The head's address")[1]
        raise SkerryError(
            f"A rented learner must reach port {port} of the head, which has no public address. "
            "Forward a public port to it, and give that in --advertise HOST:PORT."
        )
    split_address(address, "--advertise")
    return dataclasses.replace(join, address=address)


def _is_public(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_global
    return False


def _set_price(run: Launched, name: str, dollars: float, is_required: bool = False) -> None:
    try:
        admin.steer(run.id, Order(Action.PRICE, name, dollars_per_hour=dollars))
    except SkerryError as error:
        if is_required:
            raise SkerryError(
                f"The head cannot count {name} towards --max-dollars. {error}"
            ) from None
        log.warning("The dollars that are shown do not follow %s. %s", name, error)


def retire(target: str, learner: str) -> None:
    if not isinstance(found := admin.find(target), Launched):
        _hand_in(target, learner, is_required=True)
        return
    learner = f"learner-{learner}" if learner.isdigit() else learner
    with _changing(found.id) as run:
        by_host = {place.host: job for job, place in run.placements.items() if job != HEAD}
        learner = learner if learner in run.learners else by_host.get(learner, learner)
        present = [name for name in run.learners if name not in run.retired]
        if learner not in present:  # It may have joined by hand.
            try:
                _hand_in(run.id, learner, is_required=True)
            except SkerryError:
                raise SkerryError(
                    f"{run.name} has no {learner[:100]}. It has: {listed(present)}."
                ) from None
            return
        with contextlib.suppress(RetryableError):
            _hand_in(run.id, learner, is_required=False)
        host = run.placements[learner].host if learner in run.placements else None
        try:
            SCHEDULERS[run.engine_of(learner)].end(run, learner)
        except UnreachableError as error:
            log.warning("%s `skerry down` tries it again.", error)
        run.retired += (learner,)
        run.save()
        if host is None and _has_dollars(run):
            _set_price(run, learner, 0.0)
        print(
            f"{learner} is retired"
            + (f", and {host} is free." if host else ", and its job is ended.")
        )
        if present == [learner]:
            print("The run has no learner left. Use `skerry add`, or `skerry finish`.")


def _has_dollars(run: Launched) -> bool:
    with contextlib.suppress(SkerryError):
        return admin.status_of_launched(run).dollars is not None
    return False


def _hand_in(target: str, name: str, is_required: bool) -> None:
    """Has the learner push its work and leave, if it is in the run."""
    ask = admin.live_source(target)

    def current() -> LearnerStatus | None:
        return found if (found := ask().learner(name)) and found.is_present else None

    if (learner := current()) is None and not is_required:
        return
    try:
        admin.steer(target, Order(Action.RETIRE, name))
    except SkerryError:
        if is_required:
            raise
        return  # The syncer is too old for that order. The end of the job also makes it push.
    step_seconds = (learner and learner.step_seconds) or 0.0
    deadline = time.monotonic() + _LEAVING_SECONDS + _LEAVING_STEPS * step_seconds
    while current():
        if time.monotonic() > deadline:
            problem = f"{name} has not handed in its work yet."
            if is_required:
                raise RetryableError(f"{problem} It leaves after its step. SIGTERM does the same.")
            log.warning("%s", problem)
            return
        time.sleep(0.5)
    if (ended := ask().learner(name)) and ended.state == "left":
        print(f"{name} has handed in its work.")
