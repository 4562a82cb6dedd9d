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

from skerry.common.config.pinning import file_digest
from skerry.common.config.publishing import read_record
from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_sections import Tuning
from skerry.common.config.run import Exported, Vocabulary
from skerry.common.errors import SkerryError, first_line, listed
from skerry.learner.artifacts.base import Base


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

    def vocabulary(self, base: Base, wanted: Vocabulary) -> Vocabulary:
        """The adapter's new tokens, with the stops of `wanted`. It can train no others."""
        if self.run and self.run.vocabulary:
            own = self.run.vocabulary
        elif (self.folder / "tokenizer.json").exists():
            known = base.stock_tokenizer().get_vocab()
            tokenizer = Base(str(self.folder), None, base.trust_remote_code).stock_tokenizer()
            added = sorted(tokenizer.added_tokens_decoder.items())
            new = [token for _, token in added if token.content not in known]
            names = tuple(token.content for token in new)
            own = (
                Vocabulary(names) if any(token.special for token in new) else Vocabulary((), names)
            )
        else:
            own = Vocabulary()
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
    except (ValueError, RuntimeError, KeyError, safetensors.SafetensorError) as error:
        cause = " ".join(str(error).split()[:40]) or first_line(error)
        raise SkerryError(f"model.adapter does not fit {base.name}: {cause}") from None
    if odd := [*found.missing_keys, *found.unexpected_keys]:
        raise SkerryError(f"model.adapter does not fit {base.name}: only one has {odd[0]}.")
    return tuned


def holds_embeddings(base: Base) -> bool:
    """Whether the adapter brings frozen embeddings of its own, which its successor must keep."""
    if base.adapter is None:
        return False
    with safetensors.safe_open(base.adapter / "adapter_model.safetensors", "pt") as file:
        keys = list(file.keys())
    return any(
        re.search(r"(embed_tokens|lm_head|wte)(\.base_layer)?\.weight$", key) for key in keys
    )
