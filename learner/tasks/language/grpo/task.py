"""The task `grpo`: a language model learns from the rewards of its own answers to prompts."""

import copy
import dataclasses
from typing import Any

from skerry.common.errors import SkerryError, first_line
from skerry.learner.data.questions import PromptShapes, QuestionEncoder
from skerry.learner.device import parallel
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize
from skerry.learner.tasks.interface import Prepared, Survey, needing_packages
from skerry.learner.tasks.language import models
from skerry.learner.tasks.language.data import LanguageData
from skerry.learner.tasks.language.task import LanguageTask


class PromptData(LanguageData):
    SHAPES, ENCODER = PromptShapes, QuestionEncoder
    TAKES_PICTURES = TEACHES_BASE_STOP = False

    @property
    def _longest_row(self) -> int:
        """A prompt must leave the model room for its completion."""
        wanted, limit = self._recipe.grpo.max_new_tokens, self._model.positions
        if limit and wanted >= limit:
            raise SkerryError(
                f"grpo.max_new_tokens is {wanted:,}, and the model takes {limit:,} tokens in all."
            )
        return min(self._model.max_length, limit - wanted) if limit else self._model.max_length

    @property
    def template_variables(self) -> dict[str, Any]:
        given = self._recipe.grpo.options.get("chat_template_kwargs")
        return given if isinstance(given, dict) else {}


class GrpoTask(LanguageTask):
    """Only training and `skerry check` import TRL."""

    DATA = PromptData
    IS_STOCK_MODEL = True

    @property
    def answer_tokens(self) -> int:
        return self.recipe.grpo.max_new_tokens

    def _config(self) -> Any:
        with needing_packages(self.recipe):
            from . import settings
        return settings.config(self.recipe, *self._device_and_dtype())

    def survey(self, examples: int, every_row: bool = False) -> Survey:
        self._config()
        found, grpo = super().survey(examples, every_row), self.recipe.grpo
        prompt = found.facts["tokens"] / max(1, found.facts["usable"])
        found.facts["tokens_per_row"] = grpo.generations * (prompt + grpo.max_new_tokens)
        return found

    def prepare(self, ranks: Ranks, memory: DeviceMemory) -> Prepared:
        args, prepared = self._config(), super().prepare(ranks, memory)
        from .trainer import Trainer

        model, dtype, base = prepared.placed.model, prepared.placed.dtype, self.data.base
        root = models.language_model(model)
        speaker = self._speaker(root, None, memory.device, dtype)
        root.generation_config.eos_token_id = speaker.stop_ids
        wanted_beta = args.beta
        if self.recipe.tuning.method == "full":
            args.beta = 0.0  # TRL would load its reference by name, without the run's tokens.
        reference = copy.deepcopy(model).requires_grad_(False) if args.beta != wanted_beta else None
        rows = len(self.training_rows())
        try:
            trainer = Trainer(model, self.data.tokenizer, args, self.scorer, self.recipe, rows)
        except (ValueError, ImportError) as error:
            raise SkerryError(f"TRL cannot train {base.name} so: {first_line(error)}") from None
        if reference is not None:
            trainer.use_reference(reference.eval(), wanted_beta)
        parallel.move_to_device(root, memory.device, dtype)  # TRL puts QLoRA's adapter in 16 bits.
        longest = prepared.longest + self.answer_tokens
        return dataclasses.replace(
            prepared,
            trainer=trainer,
            longest=longest,
            row_bytes=prepared.row_bytes * longest // prepared.longest,
            sequences_per_row=self.recipe.grpo.generations,
        )

    def size(self) -> ModelSize:
        one, grpo = super().size(), self.recipe.grpo
        longest = min(self.model.max_length + grpo.max_new_tokens, self.model.positions or 2**62)
        checkpointed, growth = one.checkpointed_row_bytes, longest / one.tokens_per_row
        has_reference = self.recipe.tuning.method == "full" and grpo.options.get("beta")
        return dataclasses.replace(
            one,
            frozen_bytes=one.frozen_bytes + (4 * one.trainable if has_reference else 0),
            row_bytes=round(growth * one.row_bytes),
            checkpointed_row_bytes=checkpointed and round(growth * checkpointed),
            tokens_per_row=grpo.generations * longest,
        )
