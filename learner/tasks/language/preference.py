"""Direct preference optimization (Rafailov et al., arXiv 2305.18290).

The reference is the model with which the run began. Only what trains differs from it, so only that
is copied, and swapped in for one pass with no gradient before each step.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from skerry.learner.artifacts.trained import Trained
from skerry.learner.data.pairs import Pair, PairEncoder
from skerry.learner.data.preferences import PreferenceShapes
from skerry.learner.data.tokenized import Encoder
from skerry.learner.device import parallel
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize
from skerry.learner.tasks.interface import MapPasses, MicroBatch, Objective, Prepared
from skerry.learner.weights.fragments import local
from .data import LanguageData
from .objective import CausalLM
from .task import LanguageTask

Reference = Callable[[], contextlib.AbstractContextManager[CausalLM]]


class InitialWeights:
    """A reference made of this rank's part of the trainable weights, as they are now."""

    def __init__(self, policy: CausalLM, weights: Sequence[nn.Parameter]) -> None:
        parallel.reshard(policy.model)
        self._policy, self._pairs = policy, [(weight, local(weight).clone()) for weight in weights]

    @contextlib.contextmanager
    def __call__(self) -> Iterator[CausalLM]:
        self._swap()
        try:
            yield self._policy
        finally:
            self._swap()

    def _swap(self) -> None:
        parallel.reshard(self._policy.model)
        for parameter, kept in self._pairs:
            present = local(parameter).clone()
            local(parameter).copy_(kept)
            kept.copy_(present)


class Preference(Objective[Pair]):
    figure_names = "accuracy", "margin"

    def __init__(self, policy: CausalLM, reference: Reference, beta: float) -> None:
        self.model, self.device, self.dtype = policy.model, policy.device, policy.dtype
        self.policy, self.can_checkpoint = policy, policy.can_checkpoint
        self._reference, self._beta = reference, beta
        # The model's own dropout would be noise between it and its reference.
        for name, module in policy.model.named_modules():
            if isinstance(module, nn.Dropout) and "lora_" not in name:
                module.p = 0.0

    def checkpoint(self, on: bool) -> None:
        self.policy.checkpoint(on)

    def batches(self, examples: Sequence[Pair], limit: MicroBatch) -> list[Sequence[Pair]]:
        batches: list[list[Pair]] = []
        for pair in sorted(examples, key=lambda pair: (pair.seen is None, -pair.tokens)):
            grown = [*batches[-1], pair] if batches else []
            fits = grown and limit.allows(len(grown), self.cost(grown))
            if not (fits and self.policy.may_share_pass(grown[0], pair)):
                batches.append([])
            batches[-1].append(pair)
        return list(batches)

    def cost(self, batch: Sequence[Pair]) -> int:
        return self.policy.cost([side for pair in batch for side in pair.sides])

    def filler(self, length: int) -> Pair:
        side = self.policy.filler(max(2, length // 2))
        no_lead = torch.zeros((), device=self.device)
        return Pair(
            side.input_ids, side.labels, seen=side.seen, rejected=side, reference_lead=no_lead
        )

    def prepare(self, examples: Sequence[Pair], map_passes: MapPasses[Pair]) -> list[Pair]:
        """Gives each pair the reference model's lead."""

        def with_leads(pairs: Sequence[Pair]) -> list[Pair]:
            leads = zip(pairs, _leads(reference, pairs), strict=True)
            return [dataclasses.replace(pair, reference_lead=lead) for pair, lead in leads]

        was_training = self.model.training
        try:
            with self._reference() as reference:
                self.model.eval()
                return map_passes(with_leads, examples)
        finally:
            self.model.train(was_training)

    def loss(self, examples: Sequence[Pair], factor: float = 1.0) -> Tensor:
        return -factor * logsigmoid(self._margins(examples)).sum()

    def score(self, examples: Sequence[Pair]) -> Tensor:
        """A tie counts as half, so that an untrained model has an accuracy of 0.5."""
        margins = self._margins(examples)
        wins = (margins > 0).sum() + (margins == 0).sum() / 2
        return torch.stack([-logsigmoid(margins).sum(), wins, margins.sum()])

    def _margins(self, pairs: Sequence[Pair]) -> Tensor:
        reference_leads = torch.stack([pair.reference_lead for pair in pairs])
        return self._beta * (_leads(self.policy, pairs) - reference_leads)


def _leads(model: CausalLM, pairs: Sequence[Pair]) -> Tensor:
    """For each pair, the chosen answer's log-probability less that of the rejected one."""
    losses = model.losses([side for pair in pairs for side in pair.sides])
    chosen, rejected = losses.view(-1, 2).unbind(1)
    return rejected - chosen


class PreferenceData(LanguageData):
    SHAPES = PreferenceShapes
    TEACHES_BASE_STOP = False

    @functools.cached_property
    def encoder(self) -> Encoder:
        return self._encoder(
            functools.partial(PairEncoder, ends_at_eos=self._recipe.dpo.ends_at_eos)
        )


class PreferenceTask(LanguageTask):
    DATA = PreferenceData

    def prepare(self, ranks: Ranks, memory: DeviceMemory) -> Prepared:
        prepared = super().prepare(ranks, memory)
        policy = prepared.objective
        assert isinstance(policy, CausalLM)
        reference = InitialWeights(policy, prepared.placed.strategy.parameters)
        return dataclasses.replace(
            prepared,
            objective=Preference(policy, reference, self.recipe.dpo.beta),
            longest=2 * prepared.longest,
            row_bytes=2 * prepared.row_bytes,
        )

    def for_scoring(self, what: Trained | Path | None) -> tuple[Objective[Any], MicroBatch]:
        """Loads the reference as a model of its own, since an export may be merged."""
        policy, limit = super().for_scoring(what)
        initial = super().for_scoring(None)[0] if what else policy
        assert isinstance(policy, CausalLM) and isinstance(initial, CausalLM)
        initial.model.eval()
        beta = self.recipe.dpo.beta
        return Preference(policy, lambda: contextlib.nullcontext(initial), beta), limit

    def size(self) -> ModelSize:
        one = super().size()
        return dataclasses.replace(
            one,
            row_bytes=2 * one.row_bytes,
            tokens_per_row=2 * one.tokens_per_row,
            checkpointed_row_bytes=one.checkpointed_row_bytes and 2 * one.checkpointed_row_bytes,
        )
