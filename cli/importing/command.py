"""Reads axolotl's file, works out the total batch, and writes the recipe with its comments."""

import math
import os
import random
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe import Recipe, keys
from skerry.common.config.recipe_file import foreign_document, recipe_from
from skerry.common.errors import SkerryError, printable
from . import data, model, other_keys, training
from .translation import Keys, Translation

_ROWS_SAMPLED = 2000
_WIDTH = 100


@dataclass(frozen=True)
class Assumed:
    """What axolotl's file does not say."""

    gpus: int | None = None
    tokens_per_row: float | None = None
    trust_remote_code: bool = False


def import_recipe(source: Path, out: Path, assumed: Assumed) -> None:
    template_file = out.with_suffix(".jinja")
    if out.exists():
        raise SkerryError(f"{out} exists. Remove it, or name another file with --out.")
    if not isinstance(document := foreign_document(source), dict):
        raise SkerryError(f"{source} must hold keys and values, such as `base_model: ...`.")
    found, batch = translate(document, source.parent)
    if found.refusals:
        listed = "".join(f"\n  {refusal}" for refusal in found.refusals)
        raise SkerryError(printable(f"{source} cannot be imported as it is:{listed}"))
    if found.template and template_file.exists():
        raise SkerryError(f"{template_file} exists. Remove it, or name another file with --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        if found.template:
            template_file.write_text(found.template, encoding="utf-8")
            found.set("data.chat_template", str(template_file.absolute()))
        _set_batch(found, batch, assumed)
        _recipe(found)
    except BaseException:
        if found.template:
            template_file.unlink(missing_ok=True)
        raise
    out.write_text(_text(found, source.name, out.absolute().parent), encoding="utf-8")
    print(f"Wrote {out}. `skerry check` shows its rows as they will be trained.")
    for text in (text for texts in found.remarks.values() for text in texts):
        print(printable(f"- {text}"))
    if found.no_effect:
        print(printable(f"These keys have no effect here: {', '.join(found.no_effect)}"))


@dataclass(frozen=True)
class Batch:
    """axolotl's batch."""

    sequences: int
    """For each GPU, or for each group of GPUs that share their rows."""
    gpus_in_group: int
    fewest_gpus: int
    is_packed: bool


def translate(document: dict[Any, Any], folder: Path) -> tuple[Translation, Batch]:
    def located(path: str) -> str:
        """axolotl reads a path from where it is started, which is often its file's folder."""
        places = (Path(base, path).expanduser() for base in (Path.cwd(), folder))
        return next((os.path.abspath(place) for place in places if os.path.exists(place)), path)

    found = Translation()
    given = Keys(document, found)
    model.translate(given, found, located)
    training.translate(given, found)
    data.translate(given, found, located)
    batch = _batch(given)
    other_keys.settle(given)
    return found, batch


def _batch(given: Keys) -> Batch:
    def product(*names: str) -> int:
        return math.prod(max(1, given.take(int, name) or 1) for name in names)

    whole = given.take(int, "batch_size")
    whole = None if given.left.get("gradient_accumulation_steps") else whole
    sequences = product("micro_batch_size", "gradient_accumulation_steps")
    group = product("context_parallel_size", "tensor_parallel_size", "sequence_parallel_degree")
    fewest = group * product("dp_shard_size", "dp_replicate_size")
    return Batch(whole or sequences, group, fewest, bool(given.take(bool, "sample_packing")))


def _set_batch(found: Translation, batch: Batch, assumed: Assumed) -> None:
    key, gpus = "train.total_batch_size", assumed.gpus or batch.fewest_gpus
    rows = sequences = batch.sequences * max(1, gpus // batch.gpus_in_group)
    unit = "packed sequences" if batch.is_packed else "rows"
    machine = "one GPU" if gpus == 1 else f"{gpus} GPUs"
    remark = f"On {machine}, axolotl takes {sequences:,} {unit} in a step."
    if batch.is_packed:
        found.set(key, sequences)
        length = found.recipe["data.max_length"]
        mean = assumed.tokens_per_row or _mean_tokens(found, assumed)
        rows = max(sequences, round(sequences * length / mean))
        remark += f" At {mean:,.0f} tokens a row they hold {rows:,} rows, if they are full."
    elif "data.long_rows" in found.recipe:
        remark += (
            " A dropped row keeps its place in a step here, so if `skerry check` drops many,"
            " raise this in proportion."
        )
    if assumed.gpus is None:
        remark += " If it ran on more GPUs, import it again with --gpus."
    found.set(key, rows)
    found.remark(key, remark)


def _mean_tokens(found: Translation, assumed: Assumed) -> float:
    """Of a sample of the rows. A dropped row counts as none, since it keeps its place in a step.

    It needs the tokenizer and the config, and no weights.
    """
    from skerry.learner.client.inputs import RunInputs
    from skerry.learner.data.examples import Dropped
    from skerry.learner.tasks.registry import task_for

    recipe = _recipe(found)
    try:
        run = new_run("fleet", recipe, with_model=False)
        rows = task_for(RunInputs(run, None, None, assumed.trust_remote_code)).training_rows()
        sample = random.Random(0).sample(range(len(rows)), min(len(rows), _ROWS_SAMPLED))
        examples = [rows.example(index, None) for index in sample]
        if not (lengths := [own.tokens for own in examples if not isinstance(own, Dropped)]):
            raise SkerryError(f"Every row that was tried is dropped, with {examples[0]}.")
    except SkerryError as error:
        raise SkerryError(
            f"Under sample_packing, the batch depends on the rows' length. {error} To import "
            "without reading the data, give their mean with --tokens-per-row."
        ) from None
    return sum(lengths) / len(examples)


def _sections(found: Translation) -> dict[str, Any]:
    """In the order of docs/recipe.md."""
    order, sections = [key for key, _ in keys()], dict[str, Any]()
    for key in sorted(found.recipe, key=lambda key: _place_in(order, key)):
        section, _, name = key.rpartition(".")
        (sections.setdefault(section, {}) if section else sections)[name] = found.recipe[key]
    return sections


def _place_in(order: list[str], key: str) -> int:
    return next(place for place, known in enumerate(order) if f"{known}.".startswith(f"{key}."))


def _recipe(found: Translation) -> Recipe:
    try:
        return recipe_from(_sections(found))
    except SkerryError as error:
        raise SkerryError(f"The translation is no valid {error}") from None


def _text(found: Translation, source: str, folder: Path) -> str:
    def comments(texts: list[str], indent: str = "") -> list[str]:
        start = f"{indent}# "
        lines = (textwrap.wrap(printable(text), _WIDTH - len(start)) for text in texts)
        return [start + line for wrapped in lines for line in wrapped]

    def entry(name: str, value: Any, indent: str = "") -> str:
        style = None if isinstance(value, list | dict) else False
        document = {name: _tidy(value, folder)}
        text = yaml.safe_dump(
            document, default_flow_style=style, allow_unicode=True, sort_keys=False
        )
        return textwrap.indent(text, indent, lambda _line: True).rstrip("\n")

    lines, sections = comments([f"Imported from {source}."]), _sections(found)
    for name, section in sections.items():
        lines += comments(found.remarks.get(name, []))
        lines.append(f"{name}:" if isinstance(section, dict) else entry(name, section))
        for key, value in section.items() if isinstance(section, dict) else ():
            lines += comments(found.remarks.get(f"{name}.{key}", []), "  ")
            lines.append(entry(key, value, "  "))
    placed = {*sections, *found.recipe}
    lines += comments(
        [text for key, texts in found.remarks.items() if key not in placed for text in texts]
    )
    return "\n".join([*lines, ""])


def _tidy(value: Any, folder: Path) -> Any:
    """Makes the paths below the recipe's folder relative to it, and 16 of a 16.0."""
    if isinstance(value, dict):
        return {key: _tidy(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_tidy(item, folder) for item in value]
    if isinstance(value, str) and value.startswith(f"{folder}/") and os.path.exists(value):
        return os.path.relpath(value, folder)
    return int(value) if isinstance(value, float) and value.is_integer() else value
