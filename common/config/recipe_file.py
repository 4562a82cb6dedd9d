"""Reads a recipe from YAML and `--set` flags, with errors that name the key."""

import glob
import itertools
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from skerry.common import documents
from skerry.common.errors import SkerryError
from .hints import hint
from .locations import is_hub_id
from .recipe import Recipe, keys
from .recipe_sections import TEMPLATE_NAMES, Reward, Source
from .section import as_list

MAX_RECIPE_BYTES = 1 << 20
_TEMPLATE_NAMES = "auto", "none", *TEMPLATE_NAMES
_PLACES = (
    *("model.name", "model.adapter", "data.path", "data.eval_path", "data.chat_template"),
    *("script", "script_files", "data.pictures"),
)


class _BoundedLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > MAX_RECIPE_BYTES:
            raise yaml.MarkedYAMLError(problem="its aliases expand to over 1 MiB")
        return super().construct_document(node)


class _Loader(_BoundedLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value)
    if node not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        parts = itertools.chain(*node.value) if is_mapping else node.value
        known[node] = 1 + sum(_expanded_size(part, known) for part in parts)
    return known[node]


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Paths in the file are relative to it, and those in `overrides` to the working directory."""
    text = _read(path)
    if all(re.search(rf"(?m)^{key}:", text) for key in ("base_model", r"\w*datasets?")):
        command = shlex.join(["skerry", "import", str(path), "--out", "recipe.yaml"])
        raise SkerryError(f"{path} is a recipe for axolotl. `{command}` translates it.")
    return _build(_parse(text, str(path)), path, overrides)


def foreign_document(path: Path) -> Any:
    """Another program's YAML. As most do, it takes the last of a repeated key."""
    return _parse(_read(path), str(path), _BoundedLoader)


def recipe_from(document: Mapping[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    """Paths are relative to the working directory, and may be `Path`s."""
    return _build(json.loads(json.dumps(document, default=os.fspath)), Path("recipe"), overrides)


def write_recipe(recipe: Recipe, path: Path) -> None:
    path.write_text(yaml.safe_dump(recipe.model_dump(mode="json")))


def amend(recipe: Recipe, source: Path, overrides: Sequence[str]) -> Recipe:
    """A recipe that was stored in `source`, with `--set` flags on top."""
    return _build(recipe.model_dump(mode="json"), source, overrides) if overrides else recipe


def _build(document: Any, path: Path, overrides: Sequence[str]) -> Recipe:
    if not isinstance(document, dict):
        raise SkerryError(f"{path} must hold keys and values, such as `model: {{name: ...}}`.")
    document = {key: value for key, value in document.items() if value is not None}
    overridden = {_override(document, override) for override in overrides}
    for key in _PLACES:
        section, _, name = key.rpartition(".")
        folders = [Path.cwd(), path.parent] if key in overridden else [path.parent]
        _locate_in(document.get(section) if section else document, name, key, folders)
    if isinstance(data := document.get("data"), dict) and isinstance(data.get("mix"), list):
        data["mix"] = [
            {"path": entry} if isinstance(entry, str) else entry for entry in data["mix"]
        ]
        folders = [Path.cwd(), path.parent] if "data.mix" in overridden else [path.parent]
        for source, name in itertools.product(data["mix"], ("path", "eval_path", "pictures")):
            _locate_in(source, name, f"data.{name}", folders)
    if isinstance(listed := document.get("script_requirements"), str) and listed.endswith(".txt"):
        folder = Path.cwd() if "script_requirements" in overridden else path.parent
        lines = (
            re.sub(r"(^|\s)#.*", "", line).strip() for line in _read(folder / listed).splitlines()
        )
        document["script_requirements"] = list(filter(None, lines))
    if isinstance(mirror := document.get("mirror"), dict) and isinstance(mirror.get("url"), str):
        folder = Path.cwd() if "mirror.url" in overridden else path.parent
        if mirror["url"] and "://" not in mirror["url"]:
            mirror["url"] = f"file://{os.path.abspath(folder / Path(mirror['url']).expanduser())}"
    _locate_code(document, "task_class", Path.cwd() if "task_class" in overridden else path.parent)
    if isinstance(rewards := as_list(document.get("rewards")), list):
        document["rewards"] = [{"name": own} if isinstance(own, str) else own for own in rewards]
        for reward in document["rewards"]:
            _locate_code(reward, "name", Path.cwd() if "rewards" in overridden else path.parent)
    try:
        return Recipe.model_validate(document)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for item in error.errors():
            problems.setdefault(*_explain(item))
        raise SkerryError(f"{path}: " + " ".join(list(problems.values())[:5])) from None


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise SkerryError(f"Cannot read {_kind(path)}{path}: {error.strerror}.") from None
    if len(data) > MAX_RECIPE_BYTES:
        raise SkerryError(f"{path} is over 1 MiB, too large for a recipe. Is it the data?")
    try:
        text = documents.decode(data)
    except UnicodeDecodeError:
        raise SkerryError(f"{path} is not text in UTF-8. Save it as that.") from None
    # Editors, web pages and chat leave fences, tabs and no-break spaces, which YAML refuses.
    text = re.sub(r"(?m)^```.*", "", text)
    return re.sub(
        r"(?m)(^|(?<=:))\s+", lambda space: space[0].expandtabs(4).replace("\xa0", " "), text
    )


def _kind(path: Path) -> str:
    return "" if path.suffix == ".txt" else "the recipe "


def _parse(text: str, source: str, loader: type[_BoundedLoader] = _Loader) -> Any:
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SkerryError(f"{source}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise SkerryError(f"{source} is not YAML.") from None


def _override(document: dict[str, Any], override: str) -> str:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise SkerryError(f"--set takes key=value, such as train.lr=1e-4, not {override!r}.")
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(document.setdefault(section, {}), dict):
            raise SkerryError(f"--set {key}: {section} is not a section.")
        document = document[section]
    takes_text = (
        name.endswith(("name", "path", "revision", "split", "subset", "class", "adapter"))
        and text != "null"
    )
    document[name] = text if takes_text else _parse(text, f"--set {key}")
    return key


def _locate_code(values: Any, key: str, folder: Path) -> None:
    """Makes the file of a `FILE.py:NAME` an absolute path."""
    where, _, name = str(values.get(key) if isinstance(values, dict) else "").rpartition(":")
    if where.endswith(".py"):
        values[key] = f"{os.path.abspath(folder / Path(where).expanduser())}:{name}"


def _locate_in(values: Any, name: str, key: str, folders: Sequence[Path]) -> None:
    def located(value: Any) -> Any:
        return _locate(key, value, folders) if isinstance(value, str) and value else value

    if isinstance(values, dict) and name in values:
        given = values[name]
        values[name] = list(map(located, given)) if isinstance(given, list) else located(given)


def _locate(key: str, value: str, folders: Sequence[Path]) -> str:
    """Makes the value an absolute path, unless it names something remote."""
    if "://" in value or (key == "data.chat_template" and value in _TEMPLATE_NAMES):
        return value
    candidates = [os.path.abspath(folder / Path(value).expanduser()) for folder in folders]
    for candidate in candidates:
        if os.path.exists(candidate) or next(glob.iglob(candidate, recursive=True), None):
            return candidate
    if key == "model.name":
        is_remote = bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", value))
    else:
        is_remote = is_hub_id(value) and not value.endswith(".jinja")
        is_remote = is_remote and not key.startswith(("script", "data.pictures"))
    return value if is_remote else candidates[0]


def _explain(item: Any) -> tuple[str, str]:
    """The key at fault, and a sentence about it."""
    known = [key for key, _ in keys()]
    given = ".".join(str(part) for part in item["loc"])
    message = item["msg"].removeprefix("Value error, ")
    if item["type"] == "extra_forbidden":
        if re.match(r"data\.mix\.\d+\.", given):
            return (
                given,
                f"{given} is not a key of a source. It takes {', '.join(Source.model_fields)}.",
            )
        if re.match(r"rewards\.\d+\.", given):
            takes = ", ".join(Reward.model_fields)
            return given, f"{given} is not a key of a reward. It takes {takes}."
        return given, f"{given} is not a recipe key. {hint(given, known)}"
    if item["type"] == "missing":
        return given, f"{given} is required."
    if item["type"] == "model_type" and not given.startswith(("data.mix.", "rewards.")):
        example = next(key for key in known if key.startswith(f"{given}.")).split(".")[-1]
        return given, f"{given} is a section: write it as `{given}: {{{example}: ...}}`."
    key = next((key for key in known if f"{given}.".startswith(f"{key}.")), None)
    if key is None:
        return given, f"{message}."
    value, key = item["input"], given if key in ("data.mix", "rewards") else key
    value = value.get("name", value) if isinstance(value, dict) else value
    shown = repr(value)[:40] if isinstance(value, str | int | float | None) else "as given"
    return key, f"{key} cannot be {shown}: {message[0].lower()}{message[1:]}."
