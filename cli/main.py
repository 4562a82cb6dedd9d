"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import io
import json
import re
import shlex
import sys
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from skerry.common.errors import EXIT_MISCONFIGURED, SkerryError
from skerry.common.process import exits
from .launch import commands as launch_commands
from .options import AsJson, Overrides, RecipeFile, RunDirOption, Trust
from .watch import commands as watch_commands

app = typer.Typer(
    help="Fine-tune one model on GPUs that come and go, in any region or cloud.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Address = str | None


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"skerry {metadata.version('skerry')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool,
        typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    run_dir: Annotated[
        Path | None, typer.Option(help="An empty folder. Default: a new one in ./skerry-demo.")
    ] = None,
) -> None:
    """Train a tiny model on two learners, kill one, and export. Downloads nothing."""
    from .local.demo import run_demo

    run_demo(run_dir)


@app.command()
def doctor(
    as_json: AsJson = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Only the checks device and codecs.")
    ] = False,
) -> None:
    """Run on each local GPU, or else the CPU, what a learner will. Downloads nothing."""
    from .local.doctor import doctor

    if not doctor(as_json, quick):
        raise typer.Exit(EXIT_MISCONFIGURED)


@app.command()
def run(
    recipe: RecipeFile,
    run_dir: RunDirOption,
    learners: Annotated[int, typer.Option(min=1, max=256, help="How many learners.")] = 2,
    nproc: Annotated[int, typer.Option(min=1, help="Ranks in each learner.")] = 1,
    overrides: Overrides = None,
    trust_remote_code: Trust = False,
) -> None:
    """Run a syncer and its learners on this machine, until the run is finished."""
    from skerry.common.config.recipe_file import load_recipe
    from skerry.common.config.run_dir import RunDir
    from .local.fleet import LocalFleet

    loaded = load_recipe(recipe, overrides or ())
    LocalFleet(loaded, RunDir(run_dir), learners, nproc, trust_remote_code).run()


@app.command()
def syncer(
    recipe: RecipeFile,
    run_dir: RunDirOption,
    listen: Annotated[
        Address,
        typer.Option(
            metavar="HOST:PORT",
            help="Default: the port of --advertise on all interfaces, or else loopback.",
        ),
    ] = None,
    advertise: Annotated[
        Address, typer.Option(metavar="HOST:PORT", help="The address to put in join.json.")
    ] = None,
    http: Annotated[
        Address,
        typer.Option(
            metavar="HOST:PORT", help="For the dashboard and /metrics. Default: loopback."
        ),
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="Your own certificate chain (PEM).")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key (PEM).")] = None,
    tls_ca: Annotated[Path | None, typer.Option(help="The authority that signed it (PEM).")] = None,
    wait_for: Annotated[
        int, typer.Option(min=1, help="A new run starts once this many learners are ready.")
    ] = 1,
    overrides: Overrides = None,
) -> None:
    """Hold the merged weights and serve learners. Writes DIR/join.json."""
    from skerry.common.config.recipe_file import load_recipe
    from skerry.common.config.run_dir import RunDir
    from skerry.common.protocol.credentials import OwnCertificate
    from skerry.syncer.server import daemon

    own = OwnCertificate(tls_cert, tls_key, tls_ca) if tls_cert and tls_key else None
    if own is None and (tls_cert or tls_key or tls_ca):
        raise SkerryError("Your own certificate needs both --tls-cert and --tls-key.")
    options = daemon.Options(listen, advertise, http, own, wait_for)
    daemon.serve(load_recipe(recipe, overrides or ()), RunDir(run_dir), options)


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


@app.command()
def export(
    directory: Annotated[
        str,
        typer.Argument(metavar="RUN", help="A run directory, a mirror's URL, or a launched run."),
    ],
    out: Annotated[str, typer.Option(help="A folder, a bucket URL, or hf://OWNER/NAME.")],
    merge: Annotated[
        bool, typer.Option("--merge", help="Write a whole model in place of an adapter.")
    ] = False,
    best: Annotated[
        bool, typer.Option("--best", help="Take the weights that were best on the held-out rows.")
    ] = False,
    step: Annotated[int | None, typer.Option(min=0, help="Take a kept snapshot's weights.")] = None,
    dtype: Annotated[
        Precision, typer.Option(help="The type of the exported weights.")
    ] = Precision.float32,
    max_shard_size: Annotated[
        str, typer.Option(help="The size limit of one safetensors file.")
    ] = "2GB",
    sample: Annotated[
        list[str] | None,
        typer.Option(metavar="PROMPT", help="Diffusion: a row of samples.png. Repeat the flag."),
    ] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write the merged weights as a folder that transformers, peft or diffusers loads."""
    from skerry.common.config.run_dir import RunDir
    from .local.results import export_target
    from .watch.copies import source_of

    if best and step is not None:
        raise SkerryError("Give --best or --step, not both.")
    if not re.fullmatch(r"[1-9]\d*[KMG]B", max_shard_size):
        raise SkerryError("--max-shard-size must be like 500MB or 2GB.")
    source = source_of(directory)
    if isinstance(source, RunDir):
        source.read()  # Before the seconds that torch takes to import.
    from skerry.learner.artifacts.trained import ExportOptions

    samples = tuple(sample or ())
    options = ExportOptions(merge, dtype.value, max_shard_size, trust_remote_code, samples)
    export_target(directory, out, options, "best" if best else "latest" if step is None else step)


@app.command()
def restore(
    url: Annotated[str, typer.Argument(help="The run's mirror.url.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new run directory.")],
) -> None:
    """Rebuild a run from its mirror, and take it over. A head that still has the run stops."""
    from skerry.common.config.run_dir import RunDir
    from skerry.common.protocol.join import load_join
    from skerry.syncer.mirror.restore import restore

    step = restore(url, directory).status.global_step
    address = load_join(RunDir(directory).join_file).address
    command = "skerry", "syncer", str(directory / "recipe.yaml"), f"--run-dir={directory}"
    print(f"Restored global step {step}. Learners look for the head at {address}. Start it with")
    print(f"  {shlex.join([*command, f'--advertise={address}'])}")


@app.command()
def prune(
    days: Annotated[float, typer.Option(min=0, help="Keep what was used this recently.")] = 30,
) -> None:
    """Remove from this machine's cache what no run has used for a while."""
    from skerry.common.config import cache

    print(f"Removed {cache.prune(days) / 1e9:.2f} GB from {cache.cache_folder()}")


@app.command()
def check(
    recipe: RecipeFile,
    examples: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 2,
    overrides: Overrides = None,
    as_json: AsJson = False,
    trust_remote_code: Trust = False,
    every_row: Annotated[
        bool, typer.Option("--all", help="Tokenize every row, also of over 100,000.")
    ] = False,
    learners: Annotated[
        int, typer.Option(min=1, max=4096, help="Give the batch and the steps for so many.")
    ] = 1,
) -> None:
    """Show the data as training will see it: targets, lengths, dropped rows and files."""
    from skerry.common.config.pinning import new_run
    from skerry.common.config.recipe_file import load_recipe

    planned = new_run("fleet", load_recipe(recipe, overrides or ()), with_model=False)
    from skerry.learner.client.inputs import RunInputs
    from .local.check import check

    inputs = RunInputs(planned, None, None, trust_remote_code)
    check(inputs, examples, as_json, every_row, learners)


@app.command("import")
def import_recipe(
    source: Annotated[Path, typer.Argument(metavar="AXOLOTL.yml", help="A recipe for axolotl.")],
    out: Annotated[Path, typer.Option(help="The recipe to write.")] = Path("recipe.yaml"),
    gpus: Annotated[
        int | None, typer.Option(min=1, help="The GPUs that its batch is for. Default: 1.")
    ] = None,
    tokens_per_row: Annotated[
        float | None,
        typer.Option(min=1, help="With sample_packing: the mean, in place of reading the data."),
    ] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Translate an axolotl recipe into one that means the same. Loads no weights."""
    from .importing.command import Assumed, import_recipe

    import_recipe(source, out, Assumed(gpus, tokens_per_row, trust_remote_code))


@app.command()
def prefetch(
    recipe: Annotated[Path | None, typer.Argument(metavar="[RECIPE]", help="The recipe.")] = None,
    join: Annotated[
        Path | None, typer.Option(help="On a learner's machine: join.json, in place of a recipe.")
    ] = None,
    overrides: Overrides = None,
    trust_remote_code: Trust = False,
) -> None:
    """Fill this machine's caches with the model and the data, so that it needs no internet."""
    from skerry.common.config.pinning import new_run
    from skerry.common.config.recipe_file import load_recipe
    from skerry.common.protocol.join import load_join
    from skerry.learner.client import bootstrap
    from skerry.learner.client.inputs import RunInputs
    from .local.check import prefetch

    if recipe:
        loaded = load_recipe(recipe, overrides or ())
        # Cached latents go by the content of the model that made them.
        planned = new_run("fleet", loaded, with_model=loaded.kind.reads_pictures)
        prefetch(RunInputs(planned, None, None, trust_remote_code))
        return
    where = load_join(join)
    found = bootstrap.describe(where)
    prefetch(RunInputs.of(found.run, found.spec, where, trust_remote_code))


@app.command("eval")
def evaluate(
    target: Annotated[Path, typer.Argument(help="A run directory, or an exported model.")],
    recipe: Annotated[
        Path | None, typer.Option(help="Take the rows from this recipe, not from the run's.")
    ] = None,
    overrides: Overrides = None,
    base: Annotated[bool, typer.Option("--base", help="Score the model before training.")] = False,
    max_rows: Annotated[int | None, typer.Option(min=1, help="Score only this many rows.")] = None,
    as_json: AsJson = False,
    trust_remote_code: Trust = False,
) -> None:
    """Print the loss on the held-out rows, and the rewards of the answers to them."""
    from .local.results import Scoring, score

    result = score(target, Scoring(recipe, overrides or (), base, max_rows, trust_remote_code))
    summary = f"{result.rows} held-out rows"
    if result.loss is not None:
        summary = f"held-out loss {result.loss:.4f} ({result.rows} rows, {result.targets} targets)"
    summary += "".join(f"\n{name} {value:.4f}" for name, value in result.figures.items())
    print(json.dumps(vars(result)) if as_json else summary)


@app.command()
def generate(
    target: Annotated[Path, typer.Argument(help="A run directory, or an exported model.")],
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="[PROMPT]...", help="With none, it chats.")
    ] = None,
    base: Annotated[
        bool, typer.Option("--base", help="Add the answer of the model before training.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A picture to put before the prompt. Repeat the flag."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[
        float, typer.Option(min=0, max=100, help="0 takes the likeliest token.")
    ] = 0.0,
    as_json: AsJson = False,
    trust_remote_code: Trust = False,
) -> None:
    """Answer prompts with a run's model or an export, or chat with it."""
    from .local.generate import Asking, generate

    how = Asking(base, system, max_new_tokens, temperature, as_json, trust_remote_code, image or ())
    generate(target, prompts or (), how)


@app.command()
def compare(
    recipe: RecipeFile,
    out: Annotated[Path, typer.Option(help="The results' folder. A sweep there resumes.")] = Path(
        "comparison"
    ),
    arms: Annotated[str, typer.Option(help="Names with commas between, or `all`.")] = "default",
    seeds: Annotated[int, typer.Option(min=1, max=100, help="How many seeds.")] = 1,
    learners: Annotated[
        int, typer.Option(min=1, max=256, help="Learners in an arm that names no number.")
    ] = 2,
    nproc: Annotated[int, typer.Option(min=1, help="GPUs in each learner.")] = 1,
    try_lr: Annotated[
        list[float] | None,
        typer.Option(help="Tune the baseline over these rates. Repeat the flag."),
    ] = None,
    baseline_from: Annotated[
        Path | None, typer.Option(help="Reuse the baselines of the comparison in this folder.")
    ] = None,
    keep_runs: Annotated[
        bool, typer.Option("--keep-runs", help="Keep each trial's files.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the trials.")] = False,
    overrides: Overrides = None,
    trust_remote_code: Trust = False,
) -> None:
    """Train a synchronous baseline and fleets on the same rows, and compare held-out losses."""
    from skerry.common.config.recipe_file import load_recipe
    from .compare.arms import choose
    from .compare.sweep import Comparison, Sweep
    from .compare.trial import TrialRunner

    sweep = Sweep(load_recipe(recipe, overrides or ()), choose(arms), seeds, learners, try_lr or ())
    comparison = Comparison(
        sweep, TrialRunner(out, nproc, trust_remote_code, keep_runs), baseline_from
    )
    if dry_run:
        comparison.describe()
    else:
        comparison.run()


@app.command()
def plan(
    recipe: RecipeFile,
    learners: Annotated[int, typer.Option(min=1, max=4096, help="How many learners.")] = 2,
    bandwidth: Annotated[
        str,
        typer.Option(metavar="RATE", help="Each learner's bandwidth, each way: 100Mbit, 20MB/s."),
    ] = "100Mbit",
    head_bandwidth: Annotated[
        str, typer.Option(metavar="RATE", help="The head's bandwidth.")
    ] = "10Gbit",
    head_cores: Annotated[int, typer.Option(min=1, help="The head's CPU cores.")] = 2,
    step_seconds: Annotated[float, typer.Option(help="The time of one optimizer step.")] = 1.0,
    nproc: Annotated[int, typer.Option(min=1, help="GPUs in each learner.")] = 1,
    egress_price: Annotated[float, typer.Option(min=0, help="Dollars for 1 GB sent.")] = 0.09,
    parameters: Annotated[
        int | None, typer.Option(min=1, help="Trainable parameters, for task: custom.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
    trust_remote_code: Trust = False,
) -> None:
    """Predict memory, disk, bytes, egress cost and the shortest interval. Loads no weights."""
    from skerry.common.config.recipe_file import load_recipe
    from .plan.forecast import Setting, parse_rate
    from .plan.summary import show_plan

    rates = parse_rate(bandwidth, "--bandwidth"), parse_rate(head_bandwidth, "--head-bandwidth")
    setting = Setting(learners, *rates, step_seconds, nproc, head_cores, egress_price)
    show_plan(load_recipe(recipe, overrides or ()), setting, parameters, as_json, trust_remote_code)


app.add_typer(launch_commands.app)
app.add_typer(watch_commands.app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Rows and names may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    exits.collect_rarely()
    exits.allow_many_files()
    exits.log_to_stderr()
    with exits.plain_errors():
        app(prog_name="skerry")
