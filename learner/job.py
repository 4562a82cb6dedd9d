"""One learner's life: load what the recipe names, train, and stop."""

import contextlib
import logging
import os
import secrets
import signal
from collections.abc import Iterator

import safetensors.torch
import torch
import torch.distributed as dist

from ..common import documents, layout
from ..common.errors import SkerryError
from ..common.join import Join
from ..common.recipe import Recipe
from ..common.run import Description, Run, Spec
from ..common.rundir import BaselineResult, RunDir
from . import loop, models, weights
from .causal_lm import CausalLM, uses_bf16
from .fleet import Applicant, Fleet
from .gradients import Gradients
from .inputs import Inputs
from .ranks import Ranks
from .solo import Solo

log = logging.getLogger(__name__)


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise SkerryError(f"This machine has {count} GPUs: start at most that many ranks on it.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextlib.contextmanager
def _world() -> Iterator[tuple[Ranks, torch.device]]:
    device = local_device()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield Ranks(), device
    if dist.is_initialized():
        dist.destroy_process_group()


def _load(inputs: Inputs, device: torch.device) -> CausalLM:
    """The data comes first: a broken row should not wait for the weights to download."""
    dataset = inputs.training_rows()
    frozen_dtype = torch.bfloat16 if uses_bf16(device) else torch.float32
    model = models.build(inputs.recipe, inputs.base, frozen_dtype)
    return CausalLM(model.to(device).train(), dataset, device)


def join_fleet(join: Join, description: Description, name: str | None, trust: bool) -> None:
    run, spec = description.run, description.spec
    with _world() as (ranks, device):
        inputs = Inputs(run, join, spec.model_revision if spec else None, trust)
        task = _load(inputs, device)
        torch.manual_seed(secrets.randbits(32))  # Learners must not share their dropout masks.
        gradients = Gradients(run.recipe, task, ranks)
        optimizer = loop.make_optimizer(run.recipe, task.model)
        description = ranks.decide(Description, lambda: description)
        signals = signal.SIGTERM, signal.SIGINT
        applicant = Applicant(join, description, name, task.rows, inputs.base.revision, signals)
        with Fleet(task.model, optimizer, applicant, ranks) as fleet:
            loop.train(run.recipe, task, gradients, optimizer, fleet)
    log.info("The run is finished.")


def train_alone(recipe: Recipe, directory: RunDir, trust: bool) -> None:
    with _world() as (ranks, device), contextlib.ExitStack() as stack:

        def claim() -> Run:
            new = Run.new("baseline", recipe)
            stack.enter_context(directory.locked())
            if directory.run_file.exists() and directory.read().kind != "baseline":
                directory.continuation(new)
            if directory.baseline_result() and directory.continuation(new) != directory.read():
                raise SkerryError(f"{directory.path} holds the baseline of another recipe.")
            return new

        run = ranks.decide(Run, claim)
        if ranks.decide(bool, lambda: directory.baseline_result() is not None):
            log.info("This baseline is finished already.")
            return
        inputs = Inputs(run, None, None, trust)
        task = _load(inputs, device)
        if ranks.rank == 0:
            directory.write(run)
        torch.manual_seed(recipe.train.seed + ranks.rank)
        solo, optimizer = Solo(recipe, task.rows, ranks), loop.make_optimizer(recipe, task.model)
        loop.train(recipe, task, Gradients(recipe, task, ranks), optimizer, solo)
        if ranks.rank == 0:
            _save_baseline(directory, task, solo, inputs.base.revision)
    log.info("The baseline is finished, after %d steps.", solo.steps)


def _save_baseline(directory: RunDir, task: CausalLM, solo: Solo, revision: str | None) -> None:
    parameters = weights.trainable(task.model)
    tensors = {name: parameter.detach().cpu() for name, parameter in parameters.items()}
    safetensors.torch.save_file(tensors, directory.baseline_weights)
    with directory.baseline_weights.open("rb") as file:
        os.fsync(file.fileno())
    spec = Spec(layout.split(weights.specs(parameters), 1), (), task.rows, revision)
    result = BaselineResult(spec, solo.steps, solo.rows, solo.tokens)
    documents.replace_file(directory.baseline_file, documents.dump(result))
