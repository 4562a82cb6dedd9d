"""Prints recipe.md from the recipe's schema."""

import json
import re
import typing

from skerry.common.config import recipe
from skerry.common.config.recipe import keys

INTRODUCTION = """\
# The recipe

<!-- Written by `make generate` from common/config/recipe.py. -->

A recipe is a YAML file. Only `model.name` and `data.path` (or `data.mix`) are required.
Every command that takes a
recipe also takes `--set a.b=value`, where a path is relative to the working directory. An unknown
key is an error that names the nearest known one.

A run resumes under a changed recipe unless the change touches `task`, `model`, `tuning`, `data`,
`train.seed`, `sync.fragments` or `sync.layout`; but `model.dtype`, `model.attn_implementation` and
`data.packing` may change. Files are compared by content, so they may move. A larger budget
reopens a finished run. Running learners exit with code 75 if `sync.blend`, or a `train` key other
than a budget, has changed.
"""


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]


def page():
    lines, section = [INTRODUCTION], None
    for key, info in keys():
        if section != (section := re.split("[._]", key)[0]):
            about = getattr(recipe, section.capitalize(), None)
            lines += [f"\n## {section}\n", f"{about.__doc__}\n" if about else ""]
            lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        default = "unset" if info.default is None else "required"
        if not info.is_required() and info.default is not None:
            default = "`" + json.dumps(info.get_default(call_default_factory=True)).strip('"') + "`"
        named = [f"`{choice}`" for choice in choices(info.annotation)]
        options = f" One of {', '.join(named)}." if len(named) > 1 else ""
        lines.append(f"| `{key}` | {default} | {' '.join(info.description.split())}{options} |")
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


if __name__ == "__main__":
    print(page(), end="")
