"""TRL's `GRPOTrainer`, on Skerry's prompts and rewards, with a batch that may change each step."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PrinterCallback
from trl import GRPOTrainer
from trl.trainer.grpo_trainer import add_fused_lm_head

from skerry.common.config.recipe import Recipe
from skerry.learner.data.questions import Question
from skerry.learner.tasks.language.rewards.scorer import Answer, Scorer

_FAILED = math.inf
"""Marks a failure on its way to the other ranks. To TRL, NaN says that a reward does not apply."""


class Trainer(GRPOTrainer):  # type: ignore[misc]
    def __init__(
        self, model: Any, tokenizer: Any, args: Any, scorer: Scorer, recipe: Recipe, rows: int
    ) -> None:
        """`rows` are those of an epoch. TRL's own data set and rewards are only placeholders."""
        placeholders = [lambda: None] * len(recipe.rewards)
        no_rows = Dataset.from_dict({"prompt": [""]})
        super().__init__(model, placeholders, args, no_rows, processing_class=tokenizer)
        self.remove_callback(PrinterCallback)
        self.reward_func_names = recipe.reward_names
        self._scorer, self._batch, self._rows = scorer, recipe.batch, rows
        self._questions: list[Question] = []
        scorer.trainer_state.max_steps = math.ceil((recipe.total_rows(rows) or 0) / recipe.batch)

    def use_reference(self, model: Any, beta: float) -> None:
        """Does for a copy of the first weights what TRL does for a reference that it loads."""
        casts_head = self.args.cast_lm_head_to_fp32
        add_fused_lm_head(model, temperature=self.temperature, cast_lm_head_to_fp32=casts_head)
        self.ref_model = self.accelerator.prepare_model(model, evaluation_mode=True)
        self.beta = self.args.beta = beta

    def get_train_dataloader(self) -> Any:
        """It has no length, so the trainer's epoch has no end."""
        return iter(())

    def micro_batches(self, examples: Sequence[Question], most: int, first_row: int) -> list[Any]:
        """TRL generates for a whole step at its first pass, and cuts that into equal passes."""
        args, ranks, copies = self.args, self.accelerator.num_processes, self.num_generations
        multiple = ranks // math.gcd(ranks, copies)  # Each rank needs as many completions.
        count = math.ceil(len(examples) / multiple) * multiple
        prompts = itertools.islice(itertools.cycle(examples), count)
        entries = [question for question in prompts for _ in range(copies)]
        part = len(entries) // ranks
        self._questions = entries[self.accelerator.process_index * part :][:part]
        size = max(size for size in range(1, min(most, part) + 1) if part % size == 0)
        args.per_device_train_batch_size, args.generation_batch_size = size, len(entries)
        args.steps_per_generation = args.gradient_accumulation_steps = part // size
        args.ignore_data_skip, self._step = True, 0
        state = self._scorer.trainer_state
        state.global_step, state.epoch = first_row // self._batch, first_row / self._rows
        batch = [{"prompt": question.text} for question in self._questions]
        return [batch] * (part // size * self.num_iterations)

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [question.input_ids for question in self._questions], None, {}

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: list[str], completion_ids: list[list[int]]
    ) -> Tensor:
        """A group on which a reward fails gets NaN for all of them, and so no advantage."""
        answers = [Answer(*pair) for pair in zip(completions, completion_ids, strict=True)]
        first, rows = self.accelerator.process_index * len(answers), []
        groups = itertools.groupby(
            range(len(answers)), lambda at: (first + at) // self.num_generations
        )
        for places in (list(places) for _, places in groups):
            question, own = self._questions[places[0]], [answers[place] for place in places]
            if (scores := self._scorer.score_and_log(question, own)).failure:
                rows += [[_FAILED] * len(self.reward_func_names)] * len(own)
            for values in zip(*scores.values.values(), strict=True):
                rows.append([math.nan if value is None else value for value in values])
        rewards: Tensor = self.accelerator.gather(torch.tensor(rows, device=self.args.device))
        by_group = rewards.view(-1, self.num_generations * rewards.shape[1])
        has_failed = (by_group == _FAILED).any(1)
        by_group[has_failed] = math.nan
        self._metrics["train"]["failed_groups"].append(int(has_failed.sum()))
        return rewards
