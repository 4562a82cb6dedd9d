"""The commands that put a run on other machines."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from skerry.cli.options import Overrides, Trust
from skerry.common.errors import SkerryError

app = typer.Typer()


class On(StrEnum):
    skypilot = "skypilot"
    slurm = "slurm"
    kubernetes = "kubernetes"
    ssh = "ssh"


def _text(meaning: str, metavar: str = "TEXT") -> object:
    return typer.Option(help=meaning, metavar=metavar)


Name = Annotated[str, typer.Argument(help="A launched run.")]
Gpus = Annotated[
    list[str] | None,
    _text("One learner's machines. Repeat it for each.", "[CLOUD:][NODESx]COUNTxTYPE[@REGION]"),
]
OnOption = Annotated[On, typer.Option(help="What schedules the machines.")]
Image = Annotated[str | None, _text("The learners' container image, or their cloud image.")]
Sbatch = Annotated[list[str] | None, _text("Slurm: added to every job.", "OPTION")]
OnDemand = Annotated[bool, typer.Option("--on-demand", help="Rent machines that are not spot.")]
SshConfig = Annotated[Path | None, _text("ssh: in place of ~/.ssh/config.", "FILE")]
Python = Annotated[
    str | None, _text("ssh: a Python on the hosts that has Skerry's dependencies.", "PATH")
]
Prices = Annotated[Path | None, _text("A CSV file, in place of SkyPilot's.", "FILE")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Spend without asking.")]

_FIELDS = {
    "gpu": "gpus",
    "secret": "secrets",
    "head_secret": "head_secrets",
    "trust_remote_code": "trust",
}


@app.command()
def launch(
    context: typer.Context,
    recipe: Annotated[Path | None, typer.Argument(metavar="[RECIPE]", help="The recipe.")] = None,
    output: Annotated[
        str | None,
        _text("For the model: a bucket URL, hf://OWNER/NAME, or for Slurm and ssh a folder."),
    ] = None,
    gpu: Gpus = None,
    on: OnOption = On.skypilot,
    name: Annotated[str | None, _text("Default: the recipe's log.name, or its file's.")] = None,
    budget: Annotated[
        float | None, _text("In place of --gpu, rent the most compute.", "DOLLARS_PER_HOUR")
    ] = None,
    prices: Prices = None,
    on_demand: OnDemand = False,
    host: Annotated[
        list[str] | None, _text("ssh: one learner's machine. Repeat it for each.", "HOST")
    ] = None,
    ssh_config: SshConfig = None,
    python: Python = None,
    max_learners: Annotated[
        int, typer.Option(min=1, max=64, help="The most learners that --budget rents.")
    ] = 8,
    max_dollars: Annotated[
        float | None, _text("Finish, export and end at this estimated total.", "DOLLARS")
    ] = None,
    resume: Annotated[
        str | None, _text("In place of RECIPE: a new head and learners for this run.", "NAME")
    ] = None,
    no_mirror: Annotated[
        bool, typer.Option("--no-mirror", help="Keep no mirror beside a bucket's --output.")
    ] = False,
    egress_price: Annotated[float, typer.Option(min=0, help="Dollars for 1 GB sent.")] = 0.09,
    merge: Annotated[bool, typer.Option("--merge", help="Export a whole model.")] = False,
    secret: Annotated[
        list[str] | None, _text("Pass this variable to every machine, as a secret.", "NAME")
    ] = None,
    head_secret: Annotated[list[str] | None, _text("Pass it to the head alone.", "NAME")] = None,
    learner_hf_token: Annotated[
        str | None, _text("The variable with the learners' Hub token.", "NAME")
    ] = None,
    give_up_hours: Annotated[
        float, typer.Option(min=0.001, help="Export and stop after this long with no learner.")
    ] = 24.0,
    head: Annotated[
        str | None,
        _text("Default: a learner's cloud; for ssh, this machine.", "CLOUD[@REGION] or HOST"),
    ] = None,
    image: Image = None,
    head_image: Annotated[str | None, _text("Kubernetes. Default: --image.")] = None,
    namespace: Annotated[str | None, _text("Kubernetes. Default: the context's.")] = None,
    node_selector: Annotated[
        list[str] | None, _text("Kubernetes: the learners' nodes.", "LABEL=VALUE")
    ] = None,
    toleration: Annotated[
        list[str] | None,
        _text("Kubernetes: a taint of the learners' nodes.", "KEY[=VALUE][:EFFECT]"),
    ] = None,
    pull_secret: Annotated[list[str] | None, _text("Kubernetes: for the images.", "NAME")] = None,
    service_account: Annotated[str | None, _text("Kubernetes: the head's.", "NAME")] = None,
    runtime_class: Annotated[
        str | None, _text("Kubernetes: the learners', such as nvidia.", "NAME")
    ] = None,
    run_dir: Annotated[
        Path | None, _text("Slurm and ssh: the head's folder. Default: runs/NAME.", "DIR")
    ] = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, help="Spread a learner that needs more over several nodes.")
    ] = None,
    sbatch: Sbatch = None,
    head_sbatch: Annotated[list[str] | None, _text("Slurm: added to the head's.", "OPTION")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only write what would be submitted, to --out.")
    ] = False,
    out: Annotated[Path | None, _text("Where --dry-run writes.", "DIR")] = None,
    yes: Yes = False,
    overrides: Overrides = None,
    trust_remote_code: Trust = False,
) -> None:
    """Start a head and its learners in clouds, on a cluster, or on your own machines."""
    if dry_run != (out is not None):
        raise SkerryError("--dry-run and --out DIR go together. The model's place is --output.")
    if dry_run:  # The Hub's client reads this as it is imported.
        os.environ["HF_HUB_OFFLINE"] = "1"
    from skerry.common.config.recipe_file import load_recipe
    from .flags import LaunchFlags
    from .launcher import Launcher

    if bool(recipe) == bool(resume) or (resume and overrides):
        raise SkerryError("Give RECIPE, or else --resume NAME, which keeps the run's recipe.")
    loaded = load_recipe(recipe, overrides or ()) if recipe else None
    flags = LaunchFlags(
        name=name or (loaded and loaded.log.name) or (recipe.stem if recipe else ""),
        on=on.value,
        output=output,
        gpus=gpu or (),
        budget=budget,
        prices=prices,
        max_learners=max_learners,
        egress_price=egress_price,
        merge=merge,
        secrets=secret or (),
        give_up_hours=give_up_hours,
        head=head,
        image=image,
        head_image=head_image,
        namespace=namespace,
        node_selector=node_selector or (),
        run_dir=run_dir,
        gpus_per_node=gpus_per_node,
        sbatch=sbatch or (),
        head_sbatch=head_sbatch or (),
        trust=trust_remote_code,
        head_secrets=head_secret or (),
        learner_hf_token=learner_hf_token,
        max_dollars=max_dollars,
        no_mirror=no_mirror,
        toleration=toleration or (),
        pull_secret=pull_secret or (),
        service_account=service_account,
        runtime_class=runtime_class,
        on_demand=on_demand,
        host=host or (),
        ssh_config=ssh_config,
        python=python,
    )
    if loaded:
        launcher = Launcher(loaded, flags, is_dry=dry_run)
    else:
        sources = {key: context.get_parameter_source(key) for key in context.params}
        typed = {
            _FIELDS.get(key, key)
            for key, source in sources.items()
            if source and source.name != "DEFAULT"
        }
        changes = {key: value for key, value in vars(flags).items() if key in typed}
        launcher = Launcher.resuming(str(resume), changes, dry_run)
    if out:
        launcher.write(out)
    else:
        launcher.launch(yes)


@app.command()
def add(
    name: Name,
    host: Annotated[str | None, _text("A machine that ssh reaches.", "HOST")] = None,
    gpu: Annotated[
        str | None,
        _text("Machines to rent, or of the run's cluster.", "[CLOUD:][NODESx]COUNTxTYPE[@REGION]"),
    ] = None,
    on_demand: OnDemand = False,
    prices: Prices = None,
    advertise: Annotated[
        str | None, _text("Where a rented learner finds a head that is not rented.", "HOST:PORT")
    ] = None,
    ssh_config: SshConfig = None,
    python: Python = None,
) -> None:
    """Put one more learner in a launched run. Flags that are not given are those of its launch."""
    from . import changes

    if bool(host) == bool(gpu):
        raise SkerryError("Give --host, or else --gpu.")
    given: dict[str, object] = {
        "host": host and [host],
        "gpus": gpu and [gpu],
        "on_demand": on_demand,
    }
    given |= {"prices": prices, "ssh_config": ssh_config, "python": python}
    changes.add(name, advertise, **{key: value for key, value in given.items() if value})


@app.command()
def retire(
    run: Annotated[str, typer.Argument(help="A launched run, a run directory or an admin.json.")],
    learner: Annotated[
        str, typer.Argument(metavar="NAME", help="The learner's name, or its host.")
    ],
) -> None:
    """Have a learner hand in its work and leave. A machine that Skerry rented is ended."""
    from . import changes

    changes.retire(run, learner)


@app.command()
def logs(
    name: Name,
    learner: Annotated[str | None, _text("In place of the head: 0, or learner-0.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
) -> None:
    """Print the log of a launched run's head, or of one learner."""
    from skerry.deploy import registry
    from skerry.deploy.schedulers import SCHEDULERS
    from skerry.deploy.schedulers.interface import HEAD

    run = registry.require(name)
    job = HEAD if learner is None else "learner-" + learner.removeprefix("learner-")
    if job not in (HEAD, *run.learners):
        raise SkerryError(f"{run.name} has no {job}. It has: {', '.join(run.learners)}.")
    SCHEDULERS[run.engine_of(job)].logs(run, job, follow)


@app.command()
def down(
    name: Name,
    force: Annotated[
        bool,
        typer.Option("--force", help="Even if unexported work is lost, or a host is out of reach."),
    ] = False,
) -> None:
    """End a launched run's machines and jobs, and forget it."""
    from skerry.deploy import launches, registry

    run = registry.require(name)
    launches.down(run, force)
    folder = (
        f"{run.placements['head'].host}:{run.head_run_dir}" if run.head_run_dir else run.run_dir
    )
    files = f" Its files stay in {folder}" if folder else ""
    print(f"{run.name} is down.{files}")
    if run.mirror:
        print(f"Its mirror stays in {run.mirror}, until you delete it.")


@app.command()
def smoke(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL...", help="Aliases, Hub ids or folders. With none, it lists the aliases."
        ),
    ] = None,
    out: Annotated[Path, _text("The folder for results.jsonl and report.md.", "DIR")] = Path(
        "smoke"
    ),
    max_size: Annotated[str, _text("Larger models are skipped.", "PARAMETERS")] = "10B",
    minutes: Annotated[float, typer.Option(min=0.01, help="The time limit for each model.")] = 60.0,
    gpu: Gpus = None,
    on: OnOption = On.skypilot,
    output: Annotated[str | None, _text("With --gpu: the exports go under this.")] = None,
    image: Image = None,
    sbatch: Sbatch = None,
    yes: Yes = False,
    overrides: Overrides = None,
    trust_remote_code: Trust = False,
) -> None:
    """Try a short run of each model, smallest first: here, or with --gpu on launched machines."""
    from .aliases import parse_size, table

    if not models:
        print(table())
        return
    from .flags import LaunchFlags
    from .smoke import Smoke

    flags = LaunchFlags(
        "smoke",
        on.value,
        output,
        gpu or (),
        image=image,
        sbatch=sbatch or (),
        trust=trust_remote_code,
    )
    Smoke(out, parse_size(max_size), minutes, flags, overrides or ()).run(models, yes)
