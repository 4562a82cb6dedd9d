"""A language task's data: its sources, its chat template, and its rows as token ids."""

import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from skerry.common.errors import SkerryError
from skerry.learner.artifacts.base import Base
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.built_in_templates import BUILT_IN, built_in
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.mixture import InTurn, Mixture
from skerry.learner.data.questions import Question, QuestionEncoder
from skerry.learner.data.row_cache import Reading, TextCutter
from skerry.learner.data.shapes import Shapes
from skerry.learner.data.tokenized import Encoder
from . import notes, sources, vocabulary
from .base_model import LanguageModel
from .sources import Source


class LanguageData:
    """A subclass reads rows in another way by naming other classes here."""

    SHAPES: ClassVar[type[Shapes]] = Shapes
    CUTTER: ClassVar[type[TextCutter]] = TextCutter
    ENCODER: ClassVar[type[Encoder]] = Encoder
    TAKES_PICTURES: ClassVar[bool] = True
    TEACHES_BASE_STOP: ClassVar[bool] = True
    """Whether an adapter learns to follow its end of turn with the base model's stop token."""

    def __init__(self, inputs: RunInputs, model: LanguageModel) -> None:
        self._inputs, self._recipe, self._model = inputs, inputs.run.recipe, model
        assert self._recipe.data is not None
        self.section = self._recipe.data

    # The template

    @property
    def template_choice(self) -> str:
        """`data.chat_template`, or for `auto` what an earlier adapter was trained with."""
        choice, earlier = self.section.chat_template, self._model.earlier
        return earlier.chat_template() if earlier and choice == "auto" else choice

    @functools.cached_property
    def _template(self) -> str | None:
        """None for the tokenizer's own."""
        choice, tokenizer = self.template_choice, self._model.stock_tokenizer
        if (files := self._inputs.files("template")) or Path(choice).is_absolute():
            return (files[0] if files else Path(choice)).read_text(encoding="utf-8-sig")
        if choice in BUILT_IN:
            return built_in(choice, tokenizer)
        if choice == "auto" and not tokenizer.chat_template and self.has_pictures:
            return str(self._model.processor.chat_template)
        if choice in ("auto", "none"):
            return None if tokenizer.chat_template else built_in("plain", tokenizer)
        if not (text := Base.find(choice, None, False).tokenizer().chat_template):
            raise SkerryError(f"data.chat_template: {choice} has no chat template.")
        return str(text)

    @property
    def _pairs_are_chat(self) -> bool:
        if self.template_choice == "auto":
            return bool(self._model.stock_tokenizer.chat_template)
        return self.template_choice != "none"

    @property
    def _is_chat(self) -> bool:
        """Whether rows are in a chat template.

        Text is taken to be, if the recipe names a template.
        """
        caches = (source.cache for source in self._trained_sources.values())
        shapes = {shape for cache in caches for shape in cache.summary.shapes}
        is_named = self.template_choice not in ("auto", "none")
        return "messages" in shapes or ("prompt" in shapes and self._pairs_are_chat) or is_named

    def template_to_export(self) -> str | None:
        """The template that training uses, if that is not the tokenizer's own."""
        return self._template if self._is_chat or self._pairs_are_chat else None

    # The tokens

    @functools.cached_property
    def base(self) -> Base:
        """The base model with the tokens that the run has pinned, or that this data needs."""
        pinned = self._inputs.vocabulary
        return self._model.with_vocabulary(
            pinned or self._model.choose_vocabulary(self._template, self._is_chat)
        )

    @functools.cached_property
    def tokenizer(self) -> Any:
        base = self.base
        is_changed = base.vocabulary.markers or base.vocabulary.words or base.special_tokens
        return base.tokenizer() if is_changed else self._model.stock_tokenizer

    @functools.cached_property
    def encoder(self) -> Encoder:
        return self._encoder(self.ENCODER)

    def _encoder(self, kind: Callable[..., Encoder]) -> Encoder:
        has_closing = self.TEACHES_BASE_STOP and self._recipe.tuning.method != "full"
        return kind(
            self.tokenizer,
            self._longest_row,
            template_text=self._template,
            pairs_are_chat=self._pairs_are_chat,
            train_on_all=self.section.train_on == "all",
            embedding_rows=vocabulary.needed_rows(self.base),
            closing=vocabulary.closing(self.base, self.tokenizer) if has_closing else {},
            drops_long_rows=self.section.long_rows == "drop",
            processor=self.processor if self.has_pictures else None,
            template_variables=self.template_variables,
        )

    @property
    def _longest_row(self) -> int:
        return self._model.max_length

    @property
    def template_variables(self) -> dict[str, Any]:
        return {}

    # The rows

    @functools.cached_property
    def _sources(self) -> dict[str, Source]:
        def cutter() -> TextCutter:
            return self.CUTTER(self._model.stock_tokenizer, self._model.max_length)

        takes_pictures = self.TAKES_PICTURES and self._model.may_take_pictures
        reading = Reading(self.SHAPES, bool(self._recipe.rewards), takes_pictures)
        return sources.of_run(self._inputs, self.section, cutter, reading)

    @functools.cached_property
    def has_pictures(self) -> bool:
        if not (self.TAKES_PICTURES and self._model.may_take_pictures):
            return False
        return any(source.has_pictures for source in self._sources.values())

    @functools.cached_property
    def processor(self) -> Any:
        """The model's own, with the run's tokens."""
        processor = copy.copy(self._model.processor)
        processor.tokenizer = self.tokenizer
        return processor

    @property
    def _trained_sources(self) -> dict[str, Source]:
        return {name: source for name, source in self._sources.items() if source.data.path}

    def all_rows(self) -> dict[str, Dataset]:
        """Each source's rows, before any are held out."""
        trained = self._trained_sources.items()
        return {name: Dataset(source.cache, self.encoder) for name, source in trained}

    def training_sets(self) -> dict[str, Dataset]:
        trained = self._trained_sources.items()
        return {name: source.training(self.encoder) for name, source in trained}

    def held_out_sets(self) -> dict[str, Dataset]:
        found = {name: source.held_out(self.encoder) for name, source in self._sources.items()}
        return {name: rows for name, rows in found.items() if rows}

    def training_rows(self) -> Dataset | Mixture:
        sets, weights = self.training_sets(), [source.weight for source in self.section.mix]
        if weights:
            return Mixture(sets, weights, self._recipe.train.seed)
        return next(iter(sets.values()))

    def held_out_rows(self) -> Dataset | InTurn | None:
        sets = self.held_out_sets()
        return InTurn(sets) if sets and self.section.mix else next(iter(sets.values()), None)

    def questions(self, rows: int, are_held_out: bool = True) -> list[Question]:
        """The questions in the first rows. Each source of a mix gives some."""
        encoder = self._encoder(QuestionEncoder)
        sets = self.held_out_sets() if are_held_out else self.training_sets()
        chosen = InTurn({name: own.encoded_by(encoder) for name, own in sets.items()})
        found = (
            part.rows.example(index, None)
            for part in chosen.parts(min(rows, len(chosen)))
            for index in range(part.count)
        )
        return [question for question in found if isinstance(question, Question)]

    def require_trainable(self, sets: dict[str, Dataset]) -> None:
        for rows in sets.values():
            rows.require_few_unfit()
            rows.require_targets()

    def earlier_eval_rows(self) -> int:
        """The rows in a measurement of the earlier adapter's run, if that had the same data."""
        run, earlier = self._inputs.run, self._model.earlier and self._model.earlier.run
        if earlier and all(run.content(role) == earlier.content(role) for role in ("data", "eval")):
            return earlier.eval_rows
        return 0

    def notes(self) -> Iterator[str]:
        held_out = self.held_out_sets()
        for name, rows in self.training_sets().items():
            for note in notes.of_rows(rows, held_out.get(name)):
                yield f"{name}: {note}" if self.section.mix else note
        if self.template_to_export() and self.template_choice == "auto" and not self.has_pictures:
            yield "The model has no chat template, so `plain` is used, and exported."
