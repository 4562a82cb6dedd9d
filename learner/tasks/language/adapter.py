"""Goes on from a peft adapter: checks that it is of this model, and loads it to train."""

import dataclasses
import functools
import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import transformers

from skerry.common.config.pinning import file_digest
from skerry.common.config.publishing import read_record
from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_sections import Tuning
from skerry.common.config.run import Exported, Vocabulary
from skerry.common.errors import SkerryError, first_line, listed
from skerry.learner.artifacts.base import Base, loading

_EMBEDDING = re.compile(
    r"\.(?P<module>embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings)\."
    r"((?P<whole>(token_adapter\.)?(base_layer\.)?weight)|lora_B\.weight|lora_embedding_A)$"
)
"""The tensors of an adapter that have a row for each token."""
_UNREPEATABLE_INITS = "pissa_niter", "corda", "astra", "loftq", "lora_ga"
"""These change the base's weights, by random numbers or by data that the adapter does not hold."""


@dataclass(frozen=True)
class Earlier:
    """An adapter's folder, whether Skerry's or another trainer's."""

    folder: Path

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        try:
            found = dict(json.loads((self.folder / "adapter_config.json").read_bytes()))
        except (ValueError, TypeError):
            raise SkerryError("model.adapter: its adapter_config.json is not JSON.") from None
        kind, task = found.get("peft_type"), found.get("task_type") or "CAUSAL_LM"
        if (kind, task) != ("LORA", "CAUSAL_LM"):
            raise SkerryError(f"model.adapter is {kind} for {task}, and not LORA for CAUSAL_LM.")
        return found

    @functools.cached_property
    def run(self) -> Exported | None:
        return read_record(self.folder)

    @property
    def overrides(self) -> dict[str, Any]:
        return self.run.recipe.model.config if self.run and self.run.recipe.model else {}

    def chat_template(self) -> str:
        """What `data.chat_template: auto` then means."""
        data = self.run and self.run.recipe.data
        if data and data.chat_template in ("auto", "none"):
            return data.chat_template
        path = self.folder / "chat_template.jinja"
        return str(path) if path.exists() else "auto"

    def require_base(self, recipe: Recipe, base: Base) -> None:
        """Refuses an adapter of another base: by the weights' hashes if both are known, or by
        name."""
        assert recipe.model is not None
        theirs = str(self.config.get("base_model_name_or_path") or "")
        ours = recipe.model.known_as or recipe.model.name
        pinned = [file for file in (self.run.files if self.run else ()) if file.role == "model"]
        known = {file.sha256 for file in pinned if file.name.endswith(".safetensors")}
        if (
            theirs != base.name
            and base.revision is None
            and not known
            and Path(theirs).is_absolute()
        ):
            known = _digests(Path(theirs))
        if known and base.revision is None:
            is_same = known == _digests(Path(base.name))
        else:
            is_same = not theirs or _short(theirs) == _short(ours)
        if not is_same:
            raise SkerryError(
                f"model.adapter was made for another base: {theirs}, and not {ours} as it is now. "
                "Name that in model.name, or if this is a renamed copy of it, in model.known_as."
            )

    def require_repeatable(self) -> None:
        if str(init := self.config.get("init_lora_weights")).startswith(_UNREPEATABLE_INITS):
            raise SkerryError(
                f"model.adapter began with init_lora_weights: {init}, which changed the base in "
                "a way that cannot be repeated. Convert it to plain LoRA, with "
                "path_initial_model_for_weight_conversion in peft's save_pretrained. Or if "
                "model.name is that changed base, set init_lora_weights to true in its config."
            )

    def _added_tokens(self, base: Base) -> list[Any]:
        """The added tokens of the adapter's own tokenizer, in the order of their ids."""
        if (self.folder / "tokenizer.json").exists():
            tokenizer = Base(str(self.folder), None, base.trust_remote_code).stock_tokenizer()
            added = tokenizer.added_tokens_decoder
        elif (path := self.folder / "tokenizer_config.json").exists():
            listing = json.loads(path.read_bytes()).get("added_tokens_decoder", {})
            added = {int(at): transformers.AddedToken(**token) for at, token in listing.items()}
        else:
            added = {}
        return [added[index] for index in sorted(added)]

    def vocabulary(self, base: Base, wanted: Vocabulary) -> Vocabulary:
        """The adapter's new tokens, with the stops of `wanted`. It can train no others."""
        if self.run and self.run.vocabulary:
            own = self.run.vocabulary
        else:
            known = base.stock_tokenizer().get_vocab()
            new = [token for token in self._added_tokens(base) if token.content not in known]
            names = tuple(token.content for token in new)
            own = (
                Vocabulary(names) if any(token.special for token in new) else Vocabulary((), names)
            )
        present = dataclasses.replace(base, vocabulary=own).tokenizer().get_vocab()
        if lacking := [token for token in (*wanted.markers, *wanted.words) if token not in present]:
            raise SkerryError(
                f"model.adapter has no rows for the new tokens {listed(lacking)}. Keep its chat "
                "template and tokens, or merge it into its base and go on from that."
            )
        return dataclasses.replace(own, stops=wanted.stops)

    def notes(self, tuning: Tuning) -> list[str]:
        unused = [
            key for key, value in tuning if key != "method" and value != getattr(Tuning(), key)
        ]
        rank = f"model.adapter keeps its own rank, {self.config.get('r')}, and its own targets."
        return [f"{rank} These keys of tuning are not used: {listed(unused)}."] if unused else []


def _digests(folder: Path) -> set[str]:
    return {file_digest(path) for path in folder.glob("*.safetensors")}


def _short(name: str) -> str:
    """A model's name without its owner, its place in the Hub's cache, or a mark of 4-bit copies."""
    name = re.sub(r".*models--[^/]*?--([^/]+)/snapshots/.*", r"\1", name)
    return re.sub(r"(-unsloth)?-bnb-4bit$", "", name.rstrip("/").rpartition("/")[2].lower())


def load(model: Any, base: Base) -> Any:
    import peft

    assert base.adapter is not None
    try:
        with warnings.catch_warnings(action="ignore"):  # Of weights that are only being counted.
            config = peft.LoraConfig.from_pretrained(base.adapter)
            config.inference_mode, config.base_model_name_or_path = False, None
            tuned = peft.get_peft_model(model, config, revision=base.revision)
            found = tuned.load_adapter(base.adapter, "default", True, torch_device="cpu")
    except (ValueError, RuntimeError, KeyError, TypeError, safetensors.SafetensorError) as error:
        cause = " ".join(str(error).split()[:40]) or first_line(error)
        raise SkerryError(f"model.adapter does not fit {base.name}: {cause}") from None
    # With `save_embedding_layers`, peft stores a trained embedding twice, and loads one copy.
    copies = ".modules_to_save.weight", ".token_adapter.trainable_tokens_delta"
    unused = [key for key in found.unexpected_keys if not key.endswith(copies)]
    if odd := [*found.missing_keys, *unused]:
        raise SkerryError(f"model.adapter does not fit {base.name}: only one has {odd[0]}.")
    return tuned


def _embeddings(base: Base) -> list[tuple[re.Match[str], int]]:
    """The name of each tensor that has a row for each token, and that number of rows."""
    if base.adapter is None:
        return []
    path = base.adapter / "adapter_model.safetensors"
    with loading(str(base.adapter)), safetensors.safe_open(path, "pt") as file:
        names = filter(None, map(_EMBEDDING.search, file.keys()))
        return [
            (name, file.get_slice(name.string).get_shape()[-1 if name[0].endswith("_A") else 0])
            for name in names
        ]


def embedding_rows(base: Base) -> int | None:
    """The rows to which the adapter's trainer resized the embedding, if the adapter shows that."""
    return max((rows for _, rows in _embeddings(base)), default=None)


def holds_embeddings(base: Base) -> bool:
    """Whether the adapter brings frozen embeddings of its own, which its successor must keep."""
    trained = Earlier(base.adapter).config.get("modules_to_save") or () if base.adapter else ()
    return any(name["whole"] and name["module"] not in trained for name, _ in _embeddings(base))
