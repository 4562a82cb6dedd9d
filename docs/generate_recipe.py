"""Prints recipe.md from the recipe's schema."""

import json
import re
import typing

from skerry.common.config import recipe_sections
from skerry.common.config.recipe import keys

INTRODUCTION = """\
# The recipe

<!-- Written by `make generate` from the schema in common/config/. -->

A recipe is a YAML file. Only `model.name` and `data.path` (or `data.mix`) are required. An unknown
key is an error that names the nearest known one. [Comparing](comparing.md) has a few more settings.

To change a key for one command, pass `--set a.b=value`. A path there is relative to the working
directory, and one in the file is relative to the file.

To change a key of a run that has begun, restart its syncer with the new recipe:

- `task`, `model`, `tuning`, `data`, `train.seed`, `sync.fragments` and `sync.layout` cannot change,
  except for `model.dtype`, `model.attn_implementation`, `model.kernels` and `data.packing`. Files
  are compared by content, so they may move.
- A larger budget reopens a finished run.
- If another key of `train` has changed, running learners exit with code 75, to start again with it.
"""

# docs/comparing.md has these keys and values.
FOR_COMPARISONS = {"sync.blend", "outer.correction", "rda", "e3m0"}


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]


def page():
    lines, section = [INTRODUCTION], None
    for key, info in keys():
        if key in FOR_COMPARISONS:
            continue
        if section != (section := re.split("[._]", key)[0]):
            about = getattr(recipe_sections, section.capitalize(), None)
            lines += [f"\n## {section}\n", f"{about.__doc__}\n" if about else ""]
            lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        default = "unset" if info.default is None else "required"
        if not info.is_required() and info.default is not None:
            default = "`" + json.dumps(info.get_default(call_default_factory=True)).strip('"') + "`"
        named = [f"`{it}`" for it in choices(info.annotation) if it not in FOR_COMPARISONS]
        # The meaning of `task` describes each choice.
        options = f" One of {', '.join(named)}." if len(named) > 1 and key != "task" else ""
        lines.append(f"| `{key}` | {default} | {' '.join(info.description.split())}{options} |")
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


if __name__ == "__main__":
    print(page(), end="")
