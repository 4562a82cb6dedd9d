"""One step's gradient: the same for any rank count and any micro-batch size."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..common.recipe import Recipe
from .causal_lm import CausalLM
from .ranks import Ranks

_BUCKET_VALUES = 1 << 23


class Gradients:
    """Data parallel training, with the ranks' gradients summed once, after the last micro-step.

    No collective runs inside a forward or a backward pass, so ranks may have unequal numbers of
    rows, or none.
    """

    def __init__(self, recipe: Recipe, task: CausalLM, ranks: Ranks) -> None:
        self._task, self._ranks = task, ranks
        self._parameters = [p for p in task.model.parameters() if p.requires_grad]
        size = recipe.train.micro_batch_size
        self.micro_batch_size = recipe.train.batch_size if size == "auto" else size

    def compute(self, rows: list[int]) -> tuple[float | None, int]:
        """The mean loss of the step's targets, if it has any, and this rank's tokens."""
        task, size = self._task, self.micro_batch_size
        examples = task.examples(rows[self._ranks.rank :: self._ranks.size])
        (targets,) = self._ranks.total([sum(example.targets for example in examples)])
        if not targets:
            return None, 0
        task.model.zero_grad()
        # Rows of like length share a micro-batch, which saves padding.
        examples.sort(key=lambda example: -example.tokens)
        loss = torch.zeros((), device=task.device)
        for start in range(0, len(examples), size):
            part = task.loss(examples[start : start + size]) / targets
            part.backward()
            loss += part.detach()
        self._sum_over_ranks()
        return self._ranks.total([loss.item()])[0], sum(example.tokens for example in examples)

    def _sum_over_ranks(self) -> None:
        bucket: list[Tensor] = []
        values = 0
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            bucket.append(parameter.grad.view(-1))
            values += parameter.numel()
            is_full = values >= _BUCKET_VALUES or parameter is self._parameters[-1]
            if is_full and self._ranks.size > 1:
                flat = torch.cat(bucket)
                dist.all_reduce(flat)
                torch._foreach_copy_(bucket, flat.split([len(grad) for grad in bucket]))
                bucket, values = [], 0
