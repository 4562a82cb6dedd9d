"""Turns the flags of a launch into a request, with its prices."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from skerry.common.config.recipe import Recipe
from skerry.common.errors import RetryableError, SkerryError
from skerry.deploy.pricing import prices
from skerry.deploy.pricing.gpus import Machines
from skerry.deploy.request import Request, Secrets, new_id
from skerry.deploy.schedulers import skypilot
from .flags import LaunchFlags
from .quote import MachineSizes, Quote

log = logging.getLogger(__name__)

_CPU_DOLLARS = 0.1
"""An hour of one rank without a GPU, which SkyPilot's list of accelerators lacks."""


def offers(flags: LaunchFlags, is_dry: bool = False) -> list[prices.Offer]:
    if flags.prices:
        return prices.read_prices(flags.prices)
    try:
        return skypilot.catalog(flags.on_demand) if flags.on == "skypilot" and not is_dry else []
    except RetryableError as error:
        if flags.budget or flags.max_dollars:
            raise
        log.warning("No dollars will be shown. %s", error)
        return []


def price_of(machines: Machines, flags: LaunchFlags, known: list[prices.Offer]) -> float | None:
    """Dollars an hour. A machine of the user's own costs nothing."""
    if machines.host:
        return 0.0
    price = prices.price_of(machines, known)
    if price is None and flags.on == "skypilot" and not machines.gpus:
        price = _CPU_DOLLARS * machines.nodes * machines.count
    if price is None and flags.max_dollars:
        raise SkerryError(f"--max-dollars needs the price of {machines}. Give it in --prices.")
    if price is None and known:
        log.warning("No price is known for %s, so no dollars will be shown for it.", machines)
    return price


def _run_dir(flags: LaunchFlags, run_id: str) -> Path | None:
    """None where the run directory goes with the head's machine."""
    if flags.on == "ssh" and flags.head:
        return flags.run_dir or Path(".skerry/runs") / run_id
    if flags.on in ("slurm", "ssh"):
        folder = Path("runs") / re.sub(r"^\.|/", "_", flags.name)
        return (flags.run_dir or folder).expanduser().absolute()
    return None


def request_for(
    recipe: Recipe,
    flags: LaunchFlags,
    learners: Sequence[Machines],
    quote: Quote | None,
    secrets: Secrets,
) -> Request:
    run_id = new_id(flags.name)
    run_dir, is_ssh = _run_dir(flags, run_id), flags.on == "ssh"
    beside_run = str(run_dir / "export") if run_dir and not flags.head else None
    if not (output := flags.output or beside_run):
        folder = "a folder, " if is_ssh else ""
        raise SkerryError(f"Give --output: {folder}a bucket URL or hf://OWNER/NAME for the model.")
    named = recipe.log.model_copy(update={"name": recipe.log.name or flags.name})
    sizes = quote.sizes(learners, flags.merge) if quote else MachineSizes()
    request = Request(
        name=flags.name,
        id=run_id,
        recipe=recipe.model_copy(update={"log": named}),
        learners=tuple(learners),
        output=output if "://" in output else str(Path(output).expanduser().absolute()),
        merge=flags.merge,
        trust_remote_code=flags.trust,
        give_up_hours=flags.give_up_hours,
        head_memory_gb=sizes.head_memory_gb,
        head_disk_gb=sizes.head_disk_gb,
        learner_disk_gb=sizes.learner_disk_gb,
        secrets=secrets,
        head=flags.head if is_ssh else flags.head and flags.head.replace("@", "/"),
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
        runtime_class=flags.runtime_class,
        on_demand=flags.on_demand,
        ssh_config=flags.ssh_config and flags.ssh_config.expanduser().absolute(),
        python=flags.python,
        learner_cache_gb=sizes.learner_cache_gb,
    )
    if recipe.mirror.url or flags.no_mirror or run_dir or output.startswith("hf://"):
        return request
    # Beside the model, since it holds the data and the run's keys, and the model may be shared.
    is_bucket = "/" not in output.partition("://")[2].rstrip("/")
    folder_name = "/.skerry-mirror" if is_bucket else "-mirror"
    return mirrored(request, f"{output.rstrip('/')}{folder_name}/{request.id}")


def mirrored(request: Request, url: str | None) -> Request:
    mirror = request.recipe.mirror.model_copy(update={"url": url})
    return dataclasses.replace(request, recipe=request.recipe.model_copy(update={"mirror": mirror}))
