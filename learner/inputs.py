"""A run's base model and data, as this machine finds them."""

import functools
from pathlib import Path
from typing import Any

from ..common.errors import SkerryError
from ..common.join import Join
from ..common.run import Run
from . import enrolment, templates
from .base import Base, prefetch
from .corpus import Corpus, TextCutter
from .dataset import Dataset, Encoder

_MOST_HELD_OUT = 256


class Inputs:
    def __init__(
        self, run: Run, join: Join | None, revision: str | None, trust_remote_code: bool
    ) -> None:
        """`revision` is the base model's, if the run has pinned one."""
        if run.recipe.model is None or run.recipe.data is None or run.recipe.task == "custom":
            raise SkerryError("This run has task: custom, so only your own script can do that.")
        self.recipe, self.model, self.data = run.recipe, run.recipe.model, run.recipe.data
        self._run, self._join = run, join
        self._revision, self._trust = revision or self.model.revision, trust_remote_code

    def _files(self, role: str) -> list[Path]:
        return enrolment.local_files(self._run, role, self._join)

    @functools.cached_property
    def _model_name(self) -> str:
        files = self._files("model")
        return str(files[0].parent) if files else self.model.name

    @functools.cached_property
    def base(self) -> Base:
        return Base.find(self._model_name, self._revision, self._trust)

    def prefetch_model(self) -> Path:
        return prefetch(self._model_name, self._revision, weights=self.model.init == "pretrained")

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.base.tokenizer()

    @functools.cached_property
    def encoder(self) -> Encoder:
        limit = getattr(self.base.config().get_text_config(), "max_position_embeddings", None)
        choice, has_own = self.data.chat_template, bool(self.tokenizer.chat_template)
        text: str | None
        if files := self._files("template"):
            text = files[0].read_text(encoding="utf-8-sig")
        elif choice in templates.BUILT_IN:
            text = templates.built_in(choice, self.tokenizer)
        elif choice in ("auto", "none"):
            text = None if has_own else templates.built_in("plain", self.tokenizer)
        elif not (text := Base.find(choice, None, False).tokenizer().chat_template):
            raise SkerryError(f"data.chat_template: {choice} has no chat template.")
        return Encoder(
            self.tokenizer,
            max_length=min(self.data.max_length, limit or self.data.max_length),
            template_text=text,
            pairs_are_chat=has_own if choice == "auto" else choice != "none",
            train_on_all=self.data.train_on == "all",
        )

    def template_to_export(self) -> str | None:
        """The template that training uses, if that is not the tokenizer's own."""
        is_used = "messages" in self._corpus.shapes or self.encoder.pairs_are_chat
        return self.encoder.template_text if is_used else None

    def all_rows(self) -> Dataset:
        return Dataset(self._corpus, self.encoder)

    def training_rows(self) -> Dataset:
        held_out = self._held_out_count()
        part = range(held_out, len(self._corpus)) if held_out else None
        return Dataset(self._corpus, self.encoder, part)

    def held_out_rows(self) -> Dataset | None:
        if self._has_eval_files:
            return Dataset(self._read("eval"), self.encoder)
        count = self._held_out_count()
        return Dataset(self._corpus, self.encoder, range(count)) if count else None

    @property
    def _has_eval_files(self) -> bool:
        return any(file.role == "eval" for file in self._run.files)

    def _held_out_count(self) -> int:
        rows, wanted = len(self._corpus), self.data.holdout_rows
        if self._has_eval_files:
            return 0
        if wanted == "auto":
            return min(_MOST_HELD_OUT, rows // 20)
        if wanted >= rows:
            raise SkerryError(f"data.holdout_rows is {wanted}, and the data has {rows} rows.")
        return wanted

    @functools.cached_property
    def _corpus(self) -> Corpus:
        return self._read("data")

    def _read(self, role: str) -> Corpus:
        digests = [file.sha256 for file in self._run.files if file.role == role]
        files = list(zip(self._files(role), digests, strict=True))
        return Corpus(files, self.data, lambda: TextCutter(self.tokenizer, self.encoder.max_length))
