"""Creates the run if it is new, and checks that the model matches it."""

import dataclasses
import functools
import signal
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from skerry.common.config.run import Description, Spec, Vocabulary
from skerry.common.errors import SkerryError
from skerry.common.protocol.join import Join
from skerry.common.tensors import codec, layout
from skerry.common.tensors.kernels import Floats
from skerry.learner.client import bootstrap
from skerry.learner.client.link import Link
from skerry.learner.core.plan import Measurement
from skerry.learner.device import spill
from skerry.learner.device.ranks import Ranks
from skerry.learner.weights import fragments
from skerry.learner.weights.blended import BlendedWeights
from skerry.learner.weights.fragments import Weights


@dataclass(frozen=True)
class JoinRequest:
    """Which learner joins which run, and what it has loaded."""

    join: Join
    description: Description
    name: str | None = None
    rows: int = 0
    model_revision: str | None = None
    eval_rows: int = 0
    chat_template: str | None = None
    vocabulary: Vocabulary | None = None
    notes: tuple[str, ...] = ()
    measure: Callable[[int], Measurement] | None = None
    """Scores the model as it stands, on this many rows."""
    offloads_anchor: bool = False
    signals: Sequence[signal.Signals] = (signal.SIGTERM, signal.SIGHUP)
    wants_sampler: bool = False
    link: Link | None = None
    """Rank 0's link, if that has been downloading while the model loaded."""
    rows_per_step: int | None = None
    """The batch of a user's trainer, in place of the recipe's."""
    applies_lr_scale: bool = False
    companion: Callable[[], bytes] = bytes


def join_run(
    model: nn.Module, request: JoinRequest, ranks: Ranks
) -> tuple[Spec, Weights, list[bool]]:
    """The run's spec, the weights cut by it, and which fragments are its initial ones already."""
    _warn_of_batch_statistics(model)
    codec.warm_up_learner()
    recipe, spec = request.description.run.recipe, request.description.spec
    tensors = fragments.specs(fragments.trainable(model))
    is_strided = recipe.sync.layout == "strided"
    count = recipe.fragments(sum(tensor.size for tensor in tensors))
    cut = spec.layout if spec else layout.split(tensors, count, is_strided)
    blend = recipe.sync.blend
    kind = Weights if blend is None else functools.partial(BlendedWeights, own_share=blend)
    held = kind(model, cut, ranks, request.offloads_anchor)
    digests: list[str | None] = []
    offered: list[Floats] = []
    for fragment in range(len(cut.fragments)):
        values = held.initial_values(fragment)
        digests.append(None if values is None else codec.digest(values))
        if values is not None and spec is None and ranks.rank == 0:
            offered.append(spill.copy(torch.from_numpy(values)).numpy())
    facts = request.rows, request.model_revision, request.eval_rows, request.chat_template
    own = Spec(cut, (), *facts, request.vocabulary, request.notes)

    def create_run() -> Spec:
        patience = recipe.sync.outage_seconds
        companion = request.companion()
        digested = tuple(map(str, digests))
        offer = dataclasses.replace(own, digests=digested, companion_bytes=len(companion))
        while (found := bootstrap.describe(request.join, patience).spec) is None:
            bootstrap.create(request.join, patience, offer, offered, companion)
        return found

    spec = spec or ranks.decide(Spec, create_run)
    _require_same("row count", own.rows, spec.rows)
    _require_same("base model's revision", own.model_revision, spec.model_revision)
    if spec.layout != cut:
        del held
        held = kind(model, spec.layout, ranks, request.offloads_anchor)
        digests = [""] * len(spec.digests)
    pairs = zip(digests, spec.digests, strict=True)
    differ = ranks.total([ours not in (None, theirs) for ours, theirs in pairs])
    return spec, held, [not count for count in differ]


def _require_same(what: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise SkerryError(
            f"This learner does not match the run: its {what} is {ours}, not {theirs}."
        )


def _warn_of_batch_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.weight.requires_grad:
            warnings.warn(
                f"{name} is a BatchNorm. Its statistics depend on the rank count, and as buffers "
                "they are neither merged nor exported. Prefer GroupNorm or LayerNorm.",
                stacklevel=5,
            )
            return
