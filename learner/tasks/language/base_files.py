"""Gives an export the base model's own files, with only the changes that training made.

transformers would save them in its newest spelling. Older releases, and the converters and servers
that are built on those, then fail, or silently take defaults.
"""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from skerry.common.errors import SkerryError
from skerry.learner.artifacts.base import Base
from . import vocabulary

_OF_A_TOKENIZER = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*"),
    *("additional_chat_templates/*", "*processor_config.json", "spk_dict.pt"),
)
_TOKEN_FIELDS = "content", "single_word", "lstrip", "rstrip", "normalized", "special"
_ABOUT_THE_FILE = "transformers_version", "_name_or_path"

Values = dict[str, Any]


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[Values]:
    values = json.loads(path.read_bytes()) if path.exists() else {}
    yield values
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_config(base: Base, folder: Path) -> None:
    """Replaces the `config.json` that transformers has saved in `folder`."""
    stock = dataclasses.replace(base, overrides={})
    saved = Base(str(folder), None, base.trust_remote_code).config().to_dict()
    shutil.copyfile(base.folder(weights=False) / "config.json", folder / "config.json")
    with _editing(folder / "config.json") as values:
        _apply_changes(values, stock.config().to_dict(), saved)


def _apply_changes(values: Values, before: Values, after: Values) -> None:
    """Makes the changes from `before` to `after` in `values`, in the spelling that those have."""
    for key in before.keys() - after.keys():
        values.pop(key, None)
    for key, new in after.items():
        old = before.get(key)
        if new == old or key in _ABOUT_THE_FILE:
            continue
        if key == "dtype" and "torch_dtype" in values:
            values |= {name: new for name in ("torch_dtype", "dtype") if name in values}
        elif key == "rope_parameters" and key not in values:
            scaling = dict(new.get("full_attention", new))
            values["rope_theta"] = scaling.pop("rope_theta")
            values["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
        elif isinstance(new, dict) and isinstance(old, dict) and isinstance(values.get(key), dict):
            _apply_changes(values[key], old, new)
        else:
            values[key] = new


def write_tokenizer(base: Base, template: str | None, folder: Path) -> None:
    """Writes the tokenizer and the generation config. `template` is None for the base's own."""
    stock, tokenizer, source = base.stock_tokenizer(), base.tokenizer(), base.folder(weights=False)
    tokenizer.chat_template = template or tokenizer.chat_template
    _write_generation_config(base, vocabulary.stop_where_answers_end(base, tokenizer), folder)
    patterns = [*_OF_A_TOKENIZER, *tokenizer.vocab_files_names.values()]
    if "auto_map" in tokenizer.init_kwargs:
        patterns.append("*.py")
    for file in {file for pattern in patterns for file in source.glob(pattern) if file.is_file()}:
        (copy := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)

    if len(tokenizer) != len(stock):
        _add_tokens(tokenizer, stock.get_vocab(), folder)
    special = {role: getattr(tokenizer, role) for role in ("eos_token", *base.special_tokens)}
    if changed := {role: token for role, token in special.items() if token != getattr(stock, role)}:
        for path in (folder / "tokenizer_config.json", *folder.glob("special_tokens_map.json")):
            with _editing(path) as values:
                values |= changed
    if template or tokenizer.chat_template != stock.chat_template:
        _replace_template(tokenizer.chat_template, folder)
    _require_same(tokenizer, Base(str(folder), None, base.trust_remote_code).stock_tokenizer())


def _write_generation_config(base: Base, stop_ids: list[int], folder: Path) -> None:
    path, stock = folder / "generation_config.json", vocabulary.stock_generation(base)
    if base.has_file(path.name):
        shutil.copyfile(base.folder(weights=False) / path.name, path)
    else:
        stock.to_json_file(path)
    if stop_ids != vocabulary.stop_ids_of(stock):
        with _editing(path) as values:
            values["eos_token_id"] = stop_ids
            values.pop("_from_model_config", None)  # With this, the model's config would win.


def _add_tokens(tokenizer: Any, known: dict[str, int], folder: Path) -> None:
    added = {
        index: {name: getattr(token, name) for name in _TOKEN_FIELDS}
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    with _editing(folder / "tokenizer_config.json") as values:
        values["added_tokens_decoder"] = added
    for path in folder.glob("tokenizer.json"):
        with _editing(path) as values:
            listed = {token["id"] for token in values["added_tokens"]}
            values["added_tokens"] += [{"id": at} | added[at] for at in added if at not in listed]
    for path in folder.glob("added_tokens.json"):
        with _editing(path) as values:
            new = (at for at in added if added[at]["content"] not in known)
            values |= {added[at]["content"]: at for at in new}


def _replace_template(template: str, folder: Path) -> None:
    """Writes the template's own file, and replaces the base's template wherever that stands."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for path in (folder / "tokenizer_config.json", *folder.glob("chat_template.json")):
        with _editing(path) as values:
            values["chat_template"] = template


def _require_same(trained: Any, reloaded: transformers.PreTrainedTokenizerBase) -> None:
    if trained.get_vocab() != reloaded.get_vocab() or trained.eos_token != reloaded.eos_token:
        raise SkerryError(
            "The export's tokenizer does not reload as it was trained. Nothing was written."
        )
