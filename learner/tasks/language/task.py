"""The causal language-model task."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, ClassVar

import torch

from skerry.common.config.run import Vocabulary
from skerry.common.errors import SkerryError
from skerry.common.process import progress
from skerry.learner.artifacts import quantization
from skerry.learner.artifacts.base import Base, prefetch
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data import chat_template
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.mixture import InTurn, Mixture
from skerry.learner.data.row_cache import TextCutter
from skerry.learner.data.shapes import Shapes
from skerry.learner.data.tokenized import Encoder
from skerry.learner.device import parallel, placement
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.precision import compute_dtype
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize
from skerry.learner.tasks.interface import MicroBatch, Objective, Prepared, TaskInterface
from . import checkpoint, loading, models, sources, survey, vocabulary
from . import export as language_export
from .adapter import Earlier
from .generation import Speaker
from .head_loss import CHUNK_TOKENS
from .objective import CausalLM
from .sources import Source

_SCORED_TOKENS = 2048


class LanguageTask(TaskInterface):
    SHAPES: ClassVar[type[Shapes]] = Shapes
    ENCODER: ClassVar[type[Encoder]] = Encoder

    def __init__(self, inputs: RunInputs) -> None:
        super().__init__(inputs)
        assert self.recipe.model is not None and self.recipe.data is not None
        self.model, self.data = self.recipe.model, self.recipe.data
        self._revision = inputs.revision or self.model.revision

    @functools.cached_property
    def _model_name(self) -> str:
        return str(self.inputs.folder("model") or self.model.name)

    @functools.cached_property
    def _earlier(self) -> Earlier | None:
        return Earlier(folder) if (folder := self.inputs.folder("adapter")) else None

    @functools.cached_property
    def _stock(self) -> Base:
        found = Base.find(self._model_name, self._revision, self.inputs.trust_remote_code)
        if self.inputs.run.is_lenient:
            return dataclasses.replace(found, is_lenient=True)
        found = dataclasses.replace(found, overrides=self.model.config)
        if earlier := self._earlier:
            earlier.require_base(self.recipe, found)
            overrides = earlier.overrides | found.overrides
            found = dataclasses.replace(found, overrides=overrides, adapter=earlier.folder)
        checkpoint.require_trainable(self.recipe, found)
        return found

    @functools.cached_property
    def base(self) -> Base:
        if (chosen := self.inputs.vocabulary) is None:
            words = self.model.add_tokens
            chosen = vocabulary.choose(self._stock, self._template, self._is_chat, words)
            chosen = self._earlier.vocabulary(self._stock, chosen) if self._earlier else chosen
        return dataclasses.replace(self._stock, vocabulary=chosen)

    @property
    def revision(self) -> str | None:
        return self._stock.revision

    @property
    def vocabulary(self) -> Vocabulary:
        return self.base.vocabulary

    def prefetch(self) -> Path:
        folder = prefetch(self._model_name, self._revision, self.model.init == "pretrained")
        self.require_targets()
        return folder

    @functools.cached_property
    def _stock_tokenizer(self) -> Any:
        return self._stock.stock_tokenizer()

    @functools.cached_property
    def tokenizer(self) -> Any:
        is_stock = not (self.vocabulary.markers or self.vocabulary.words)
        return self._stock_tokenizer if is_stock else self.base.tokenizer()

    @functools.cached_property
    def max_length(self) -> int:
        limit = getattr(self._stock.config().get_text_config(), "max_position_embeddings", None)
        return min(self.data.max_length, limit or self.data.max_length)

    @property
    def _template_choice(self) -> str:
        choice = self.data.chat_template
        return self._earlier.chat_template() if self._earlier and choice == "auto" else choice

    @functools.cached_property
    def _template(self) -> str | None:
        """None for the tokenizer's own."""
        choice, tokenizer = self._template_choice, self._stock_tokenizer
        if files := self.inputs.files("template") or [Path(choice)] * Path(choice).is_absolute():
            return files[0].read_text(encoding="utf-8-sig")
        if choice in chat_template.BUILT_IN:
            return chat_template.built_in(choice, tokenizer)
        if choice in ("auto", "none"):
            return None if tokenizer.chat_template else chat_template.built_in("plain", tokenizer)
        if not (text := Base.find(choice, None, False).tokenizer().chat_template):
            raise SkerryError(f"data.chat_template: {choice} has no chat template.")
        return str(text)

    @property
    def _pairs_are_chat(self) -> bool:
        choice = self._template_choice
        return bool(self._stock_tokenizer.chat_template) if choice == "auto" else choice != "none"

    @property
    def _is_chat(self) -> bool:
        """Text and tokens are taken to be formatted by a template that the recipe names."""
        shapes = {shape for it in self._trained.values() for shape in it.cache.summary.shapes}
        is_named = self._template_choice not in ("auto", "none")
        return "messages" in shapes or ("prompt" in shapes and self._pairs_are_chat) or (is_named)

    @functools.cached_property
    def encoder(self) -> Encoder:
        is_adapter = self.recipe.tuning.method != "full" and self.recipe.task != "dpo"
        return self.ENCODER(
            self.tokenizer,
            self.max_length,
            template_text=self._template,
            pairs_are_chat=self._pairs_are_chat,
            train_on_all=self.data.train_on == "all",
            embedding_rows=vocabulary.needed_rows(self.base),
            is_lenient=self.base.is_lenient,
            closing=vocabulary.closing(self.base, self.tokenizer) if is_adapter else {},
        )

    def template_to_export(self) -> str | None:
        """The template that training uses, if that is not the tokenizer's own."""
        return self._template if self._is_chat or self._pairs_are_chat else None

    @functools.cached_property
    def _sources(self) -> dict[str, Source]:
        def cutter() -> TextCutter:
            return TextCutter(self._stock_tokenizer, self.max_length, self.inputs.run.is_lenient)

        return sources.of_run(self.inputs, self.data, cutter, self.SHAPES)

    @property
    def _trained(self) -> dict[str, Source]:
        return {name: it for name, it in self._sources.items() if it.data.path}

    def all_rows(self) -> dict[str, Dataset]:
        return {name: Dataset(it.cache, self.encoder) for name, it in self._trained.items()}

    def _training_sets(self) -> dict[str, Dataset]:
        return {name: it.training(self.encoder) for name, it in self._trained.items()}

    def _held_out_sets(self) -> dict[str, Dataset]:
        found = {name: it.held_out(self.encoder) for name, it in self._sources.items()}
        return {name: it for name, it in found.items() if it}

    def training_rows(self) -> Dataset | Mixture:
        sets, weights = self._training_sets(), [it.weight for it in self.data.mix]
        return (
            Mixture(sets, weights, self.recipe.train.seed) if weights else next(iter(sets.values()))
        )

    def held_out_rows(self) -> Dataset | InTurn | None:
        sets = self._held_out_sets()
        return InTurn(sets) if sets and self.data.mix else next(iter(sets.values()), None)

    def require_targets(self) -> None:
        for rows in self._training_sets().values():
            rows.require_targets()

    @property
    def earlier_eval_rows(self) -> int:
        run, earlier = self.inputs.run, self._earlier and self._earlier.run
        if earlier and all(run.content(it) == earlier.content(it) for it in ("data", "eval")):
            return earlier.eval_rows
        return 0

    def notes(self) -> list[str]:
        return self._first_notes + survey.of_tokens(self.base, self.encoder)

    @functools.cached_property
    def _first_notes(self) -> list[str]:
        held_out, found = self._held_out_sets(), []
        for name, rows in self._training_sets().items():
            notes = survey.of_data(rows, held_out.get(name))
            found += [f"{name}: {it}" if self.data.mix else it for it in notes]
        found += self._earlier.notes(self.recipe.tuning) if self._earlier else []
        if self.max_length < self.data.max_length:
            found.append(
                f"data.max_length is lowered from {self.data.max_length:,} to "
                f"{self.max_length:,}, the model's max_position_embeddings."
            )
        if self.template_to_export() and self._template_choice == "auto":
            found.append("The model has no chat template, so `plain` is used, and exported.")
        if models.is_stored_quantized(self._stock) and self.recipe.tuning.method == "lora":
            found.append("The model is quantized already, so this is QLoRA.")
        if models.is_dequantized(self._stock):
            found.append(
                f"The model is stored in {quantization.stored_method(self._stock.config())}, "
                "which cannot be trained. It is dequantized as it loads, and takes more memory "
                "than its files do."
            )
        return super().notes() + found

    def survey(self, examples: int, every_row: bool = False) -> dict[str, Any]:
        """Refuses what a run would, and tokenizes the rows."""
        rows = self.all_rows()
        self.size()
        is_whole = self.model.init == "random" or checkpoint.require_whole(self.recipe, self._stock)
        report, training = survey.count(rows, examples, every_row), self.training_rows()
        counts = training.counts if isinstance(training, Mixture) else [len(training)]
        survey.add_shares(report["sources"], counts)
        caches = [it.cache for it in rows.values()]
        if apart := {n: it for n, it in self._held_out_sets().items() if it.cache not in caches}:
            report["held_out_dropped"] = survey.count(apart, 0, every_row)["dropped"]
        report["columns"] = {
            kind: list(dict.fromkeys(name for it in caches for name in getattr(it.summary, kind)))
            for kind in ("used", "left")
        }
        notes = self.notes()
        if not is_whole:
            notes.append("The weights are not on this machine, so they were not checked.")
        if report["tokenized"] < report["rows"]:
            notes.append(
                f"Tokens, lengths and dropped rows are estimated from {report['tokenized']:,} "
                "rows. `skerry check --all` tokenizes every row."
            )
        return super().survey(examples) | report | {"notes": notes}

    def prepare(self, ranks: Ranks, memory: DeviceMemory) -> Prepared:
        """The data is read first, so that a bad row costs no download."""
        self.require_targets()
        with progress.doing("Loading the model"):
            placed = loading.place(self.recipe, self.base, ranks, memory)
        objective = CausalLM(placed.model, memory.device, placed.dtype)
        limit = self.encoder.max_length
        objective.choose_fast_paths(placed.strategy, self.data.packing, limit)
        lengths = (it.longest_length() for it in self._training_sets().values())
        longest = limit if self.data.packing is True else max(lengths)
        row_bytes = _row_bytes(placed.model, longest, placed.dtype.itemsize, checkpointed=False)
        return Prepared(objective, placed, longest, row_bytes)

    def for_scoring(self, what: Trained | Path | None) -> tuple[Objective[Any], MicroBatch]:
        for rows in self._held_out_sets().values():
            rows.require_targets()
        model, device, dtype = self._placed(what)
        objective, limit = CausalLM(model, device, dtype), MicroBatch(tokens=_SCORED_TOKENS)
        objective.choose_fast_paths(parallel.Replicated(model, Ranks()), "auto", _SCORED_TOKENS)
        return objective, limit

    def _placed(self, what: Trained | Path | None) -> tuple[Any, torch.device, torch.dtype]:
        model, device = (
            language_export.model_of(what, self.recipe, self.base),
            placement.local_device(),
        )
        dtype = compute_dtype(self.recipe, device)
        parallel.move_to_device(models.language_model(model.requires_grad_(False)), device, dtype)
        return model.eval(), device, dtype

    def speaker(self, what: Trained | Path | None, template: str | None) -> Speaker:
        """It needs no data. `template` is the one that the run exports."""
        model, device, dtype = self._placed(what)
        model = model.unload() if what is None and self._earlier else model
        return self._speaker(models.language_model(model), template, device, dtype)

    def _speaker(
        self, model: Any, template: str | None, device: torch.device, dtype: torch.dtype
    ) -> Speaker:
        is_chat = template or (self.tokenizer.chat_template and self._template_choice != "none")
        form = chat_template.Template(self.tokenizer, template, set()) if is_chat else None
        return Speaker(model, self.tokenizer, form, self.vocabulary.stops, device, dtype)

    def answers(self, prepared: Prepared) -> tuple[str, ...]:
        policy, wanted = self._language_model(prepared.objective), self.recipe.eval
        if not wanted.prompts:
            return ()

        def answer(prompt: str) -> str:
            try:
                return speaker.answer([chat_template.said("user", prompt)], wanted.max_new_tokens)
            except SkerryError as error:
                raise SkerryError(f"eval.prompts: {error}") from None

        with policy.generating() as model:
            speaker = self._speaker(model, self.template_to_export(), policy.device, policy.dtype)
            passes = [functools.partial(answer, it) for it in wanted.prompts]
            return tuple(prepared.placed.strategy.attempt(passes, backward=False) or ())

    def _language_model(self, objective: Objective[Any]) -> CausalLM:
        assert isinstance(objective, CausalLM)
        return objective

    def export(self, trained: Trained, folder: Path, options: ExportOptions) -> list[str]:
        chosen, template = trained.spec.vocabulary, trained.spec.chat_template
        chosen = chosen or vocabulary.choose(self._stock, template, template is not None, ())
        base = dataclasses.replace(self._stock, vocabulary=chosen)
        return language_export.export(base, trained, folder, options)

    def size(self) -> ModelSize:
        recipe, base = models.portable(self.recipe), self._stock
        if self._earlier:
            base = dataclasses.replace(
                base, vocabulary=self._earlier.vocabulary(base, Vocabulary())
            )
        with torch.device("meta"):
            model = models.tune(models.from_config(recipe, base), recipe, base)
        inner, width = models.language_model(model), 4 if self.model.dtype == "float32" else 2
        trainable = sum(p.numel() for p in inner.parameters() if p.requires_grad)
        frozen = sum(p.numel() for p in inner.parameters() if not p.requires_grad)
        frozen_bytes = width * frozen
        if recipe.tuning.method == "qlora" or models.is_stored_quantized(base):
            blocks = (p for layer in models.layers(model) for p in layer.parameters())
            quantized = sum(p.numel() for p in blocks if p.ndim == 2 and not p.requires_grad)
            frozen_bytes -= int((width - quantization.BYTES_PER_VALUE) * quantized)
        tokens = self.max_length
        plain, least = (_row_bytes(model, tokens, width, it) for it in (False, True))
        checkpointed = least if inner.supports_gradient_checkpointing else None
        return ModelSize(trainable, frozen_bytes, plain, trainable + frozen, tokens, checkpointed)


def _row_bytes(model: Any, tokens: int, width: int, checkpointed: bool) -> int:
    """Korthikanti et al. (arXiv 2205.05198) count 17 values for each unit of a layer.

    Gates, float32 norms and adapters make that about 32, and DoRA twice as many. One chunk of
    logits is held twice.
    """
    embedding = models.language_model(model).get_input_embeddings()
    words, hidden = getattr(embedding, "original_module", embedding).weight.shape
    layers = len(models.layers(model))
    each = 64 if any(it.use_dora for it in getattr(model, "peft_config", {}).values()) else 32
    kept = layers + each if checkpointed else each * layers
    return int(tokens * width * kept * hidden + min(tokens, CHUNK_TOKENS) * (width + 4) * words)
