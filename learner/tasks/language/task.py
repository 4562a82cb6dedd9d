"""The causal language-model task, made of its model, its data and its export."""

import functools
from pathlib import Path
from typing import Any, ClassVar

import torch

from skerry.common.errors import SkerryError
from skerry.common.process import progress
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.chat_template import Template, said
from skerry.learner.data.examples import Rows
from skerry.learner.device import parallel, placement
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.parallel import Replicated
from skerry.learner.device.precision import compute_dtype
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize
from skerry.learner.tasks.interface import MicroBatch, Objective, Prepared, Survey, TaskInterface
from . import export, loading, models, notes, preview, survey
from .base_model import LanguageModel, row_bytes
from .data import LanguageData
from .export import LanguageExport
from .generation import Speaker
from .objective import CausalLM
from .rewards import answering
from .rewards.scorer import Scorer

_SCORED_TOKENS = 2048


class LanguageTask(TaskInterface):
    MODEL: ClassVar[type[LanguageModel]] = LanguageModel
    DATA: ClassVar[type[LanguageData]] = LanguageData
    EXPORT: ClassVar[type[LanguageExport]] = LanguageExport
    IS_STOCK_MODEL: ClassVar[bool] = False
    """Whether another library trains the model, and needs it whole, unfused and unpacked."""

    def __init__(self, inputs: RunInputs) -> None:
        super().__init__(inputs)
        self.model = self.MODEL(inputs)
        self.data = self.DATA(inputs, self.model)

    def training_rows(self) -> Rows:
        return self.data.training_rows()

    def held_out_rows(self) -> Rows | None:
        return self.data.held_out_rows()

    def size(self) -> ModelSize:
        return self.model.size()

    def prefetch(self) -> Path:
        folder = self.model.prefetch()
        self.data.require_trainable(self.data.training_sets())
        return folder

    def notes(self) -> list[str]:
        return [*self._first_notes, *notes.of_tokens(self.data.base, self.data.encoder)]

    @functools.cached_property
    def _first_notes(self) -> list[str]:
        return [*super().notes(), *self.data.notes(), *self.model.notes()]

    def survey(self, examples: int, every_row: bool = False) -> Survey:
        self.data.all_rows()  # A bad row is named before a bad model is.
        self.size()
        are_weights_checked = self.model.check_weights()
        facts = super().survey(examples).facts | survey.facts(self.data, examples, every_row)
        facts["notes"] = self.notes()
        if not are_weights_checked:
            facts["notes"].append("The weights are not on this machine, so they were not checked.")
        if facts["tokenized"] < facts["rows"]:
            facts["notes"].append(
                f"Tokens, lengths and dropped rows are estimated from {facts['tokenized']:,} "
                "rows. `skerry check --all` tokenizes every row."
            )
        refusal = None
        try:
            self.data.require_trainable(self.data.training_sets())
            if self.recipe.rewards:
                self._try_rewards(facts)
        except SkerryError as error:
            refusal = error
        return Survey(facts, list(preview.of(facts, self.data.tokenizer)), refusal)

    def _try_rewards(self, facts: dict[str, Any]) -> None:
        if not (questions := self.data.questions(answering.TRIED_ROWS, are_held_out=False)):
            raise SkerryError("rewards need rows with a question, and these have none.")
        facts["rewards"] = trials = answering.trials(self.scorer, questions, self.data.tokenizer)
        if all(trial["failure"] for trial in trials):
            raise SkerryError(f"{trials[0]['failure']} So it does on each row that was tried.")

    @functools.cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.inputs)

    @property
    def answer_tokens(self) -> int:
        """The longest answer that rewards score."""
        return self.recipe.eval.max_new_tokens

    def rewards(
        self, objective: Objective[Any], strategy: Replicated, ranks: Ranks, rows: int
    ) -> dict[str, float]:
        if not (self.recipe.rewards and (questions := self.data.questions(rows))):
            return {}
        policy: CausalLM = getattr(objective, "policy", objective)  # type: ignore[arg-type]
        questions.sort(key=lambda question: question.tokens)
        with policy.generating() as model:
            speaker = self._speaker(model, None, policy.device, policy.dtype)
            answers = answering.answers(speaker, strategy, questions, self.answer_tokens)
        return {} if ranks.rank else self.scorer.figures(questions, answers)

    def prepare(self, ranks: Ranks, memory: DeviceMemory) -> Prepared:
        """Reads the data and then loads the model, so that a bad row costs no download."""
        data, sets = self.data, self.data.training_sets()
        data.require_trainable(sets)
        if self.recipe.rewards:
            self._try_rewards({})
        with progress.doing("Loading the model"):
            placed = loading.place(self.recipe, data.base, ranks, memory, self.IS_STOCK_MODEL)
        objective = CausalLM(placed.model, memory.device, placed.dtype)
        packing = self._packing(data.section.packing)
        objective.choose_fast_paths(placed.strategy, packing, self.model.max_length)
        pictured = (side for rows in sets.values() for row in rows.pictured() for side in row.sides)
        objective.pictured_row = max(pictured, key=lambda row: row.tokens, default=None)
        if packing is True:
            longest = self.model.max_length
        else:
            longest = max(rows.longest_length() for rows in sets.values())
        return Prepared(
            objective,
            placed,
            longest,
            row_bytes(placed.model, longest, placed.dtype.itemsize, checkpointed=False),
            model_revision=data.base.revision,
            chat_template=data.template_to_export(),
            vocabulary=data.base.vocabulary,
            eval_rows=data.earlier_eval_rows(),
            answer_prompts=functools.partial(self._answer_prompts, objective, placed.strategy),
        )

    def _packing(self, wanted: bool | str) -> bool | str:
        """A model gives pictures positions and masks of their own, so their rows are padded."""
        return not (self.IS_STOCK_MODEL or self.data.has_pictures) and wanted

    def for_scoring(self, what: Trained | Path | None) -> tuple[Objective[Any], MicroBatch]:
        self.data.require_trainable(self.data.held_out_sets())
        objective = CausalLM(self._for_inference(what), *self._device_and_dtype())
        alone = Replicated(objective.model, Ranks())
        objective.choose_fast_paths(alone, self._packing("auto"), _SCORED_TOKENS)
        return objective, MicroBatch(tokens=_SCORED_TOKENS)

    def export(self, trained: Trained, folder: Path, options: ExportOptions) -> list[str]:
        template, chosen = trained.spec.chat_template, trained.spec.vocabulary
        chosen = chosen or self.model.choose_vocabulary(template, is_chat=template is not None)
        return self.EXPORT(self.model.with_vocabulary(chosen), trained, options).write(folder)

    def speaker(self, what: Trained | Path | None, template: str | None) -> Speaker:
        """Loads the model for `skerry generate`, with the template that the run exports."""
        model = self._for_inference(what)
        if what is None and self.model.earlier:
            model = model.unload()
        return self._speaker(models.language_model(model), template, *self._device_and_dtype())

    def _device_and_dtype(self) -> tuple[torch.device, torch.dtype]:
        device = placement.local_device()
        return device, compute_dtype(self.recipe, device)

    def _for_inference(self, what: Trained | Path | None) -> Any:
        model = export.model_of(what, self.recipe, self.data.base).requires_grad_(False)
        parallel.move_to_device(models.language_model(model), *self._device_and_dtype())
        return model.eval()

    def _speaker(
        self, model: Any, template: str | None, device: torch.device, dtype: torch.dtype
    ) -> Speaker:
        data, tokenizer = self.data, self.data.tokenizer
        is_chat = template or (tokenizer.chat_template and data.template_choice != "none")
        form = Template(tokenizer, template, set(), data.template_variables) if is_chat else None
        return Speaker(
            model,
            tokenizer,
            form,
            data.base.vocabulary.stops,
            device,
            dtype,
            lambda: data.processor,
        )

    def _answer_prompts(self, policy: CausalLM, strategy: Replicated) -> tuple[str, ...]:
        wanted = self.recipe.eval
        if not wanted.prompts:
            return ()

        def answer(prompt: str) -> str:
            try:
                return speaker.answer([said("user", prompt)], wanted.max_new_tokens)
            except SkerryError as error:
                raise SkerryError(f"eval.prompts: {error}") from None

        with policy.generating() as model:
            template = self.data.template_to_export()
            speaker = self._speaker(model, template, policy.device, policy.dtype)
            passes = [functools.partial(answer, prompt) for prompt in wanted.prompts]
            return tuple(strategy.attempt(passes, backward=False) or ())
