"""A learner: `torchrun -m skerry.learner`, or `python -m skerry.learner` for a single rank."""

import argparse
import dataclasses
import logging
import os
import signal
import threading
import time
from pathlib import Path

from skerry.common.config.recipe_file import amend, load_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.process import exits, hardware, progress
from skerry.common.protocol.join import JOIN_VARIABLE, load_join
from skerry.common.protocol.messages import check_name
from .client import bootstrap
from .client.inputs import RunInputs, require_trust
from .client.link import Link

log = logging.getLogger("skerry.learner")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("torchrun -m skerry.learner", description=__doc__)
    add = parser.add_argument_group("in a fleet").add_argument
    add("--join", metavar="FILE", help=f"the syncer's join.json; or its content in {JOIN_VARIABLE}")
    add("--name", help="a restart under the same name replaces the old process at once")
    add("--syncer", metavar="HOST:PORT", help="in place of the join file's address")
    add(
        "--connect-timeout",
        type=float,
        default=bootstrap.CONNECT_SECONDS,
        metavar="SECONDS",
        help="how long to try for the first contact (default: %(default).0f)",
    )
    add = parser.add_argument_group("alone, as the synchronous baseline").add_argument
    add("--recipe", type=Path)
    add("--run-dir", type=Path)
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a recipe key")
    add = parser.add_argument_group(
        "for this learner's hardware, in place of the recipe's"
    ).add_argument
    add("--shard", choices=["auto", "ddp", "fsdp"])
    add("--anchor", choices=["auto", "device", "cpu"])
    add("--micro-batch-size", metavar="ROWS")
    add("--require-gpu", action="store_true", help="fail rather than train on the CPU")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="let the model run its own Python code"
    )
    # For `skerry compare`, which makes learners of unequal speed on equal hardware.
    parser.add_argument("--slowdown", type=float, default=1.0, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.recipe or args.run_dir or args.set:
        if args.join or args.syncer:
            parser.error(
                "in a fleet the syncer owns the recipe: drop --recipe, --run-dir and --set"
            )
        if not (args.recipe and args.run_dir):
            parser.error("the baseline needs both --recipe and --run-dir")
    return args


def _stop_when_orphaned(parent: int) -> None:
    """Stops this worker if torchrun is killed, so that it does not keep its GPU."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def _check_hardware(args: argparse.Namespace) -> None:
    if args.require_gpu:
        from .device.placement import require_gpu

        require_gpu()


def main() -> None:
    args = _arguments()
    exits.collect_rarely()
    hardware.tune_allocators()
    exits.log_to_stderr(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_stop_when_orphaned, args=(os.getppid(),), daemon=True).start()
    given = ((key, getattr(args, key)) for key in ("shard", "anchor", "micro_batch_size"))
    own = [f"train.{key}={value}" for key, value in given if value]
    # torch takes seconds to import, so what can be refused without it is refused first.
    if args.recipe:
        recipe = load_recipe(args.recipe, [*args.set, *own])
        _check_hardware(args)
        with progress.doing("Starting torch"):
            from .training.job import train_alone

        train_alone(recipe, RunDir(args.run_dir), args.trust_remote_code)
        return
    if args.name is not None:
        check_name(args.name)
    join = load_join(args.join, args.syncer)
    description = bootstrap.describe(join, args.connect_timeout)
    if description.finished:
        log.info("The run is finished already.")
        return
    run = description.run
    run = dataclasses.replace(run, recipe=amend(run.recipe, Path("the run's recipe"), own))
    description = dataclasses.replace(description, run=run)
    require_trust(run.recipe, args.trust_remote_code)
    if run.recipe.kind.runs_script:
        _check_hardware(args)
        from .script import runner

        runner.train(RunInputs.of(run, description.spec, join, args.trust_remote_code), args.name)
        return
    link = None
    if description.spec and os.environ.get("RANK", "0") == "0":
        link = Link(join, description, description.spec, args.name)
    try:
        _check_hardware(args)
        with progress.doing("Starting torch"):
            from .training.job import join_fleet

        join_fleet(join, description, args.name, link, args.trust_remote_code, args.slowdown)
    except BaseException:
        if link:
            link.abandon()
        raise


if __name__ == "__main__":
    with exits.plain_errors():
        main()
