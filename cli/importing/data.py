"""Translates the data sets, the chat template, and the kind of task."""

import os
import re
from collections.abc import Callable
from typing import Any

from . import other_keys
from .translation import Keys, Translation

_AXOLOTLS_LENGTH = 512
_SAME_TEXT = {"chatml": "chatml_without_bos", "llama3": "llama3", "gemma": "gemma", "phi_3": "phi3"}
_OF_A_FAMILY = {
    "gemma3": (r"gemma-?3.*-it", "google/gemma-3-4b-it"),
    "gemma3n": (r"gemma-?3n.*-it", "google/gemma-3n-E2B-it"),
    "gemma4": (r"gemma-?4.*-it", "google/gemma-4-E2B-it"),
    "gemma4_unified": (r"gemma-?4.*-it", None),
    "qwen_25": (r"qwen2\.5.*instruct", "Qwen/Qwen2.5-7B-Instruct"),
    "qwen3": (r"qwen3-(?!.*base)", "Qwen/Qwen3-8B"),
    "qwen3_5": (r"qwen3\.[5-9]-(?!.*base)", "Qwen/Qwen3.5-9B"),
    "qwen2_vl": (r"qwen.*vl", None),
    "llama3_2_vision": (r"llama.*vision.*instruct", None),
    "llama4": (r"llama-4.*instruct", "meta-llama/Llama-4-Scout-17B-16E-Instruct"),
    "llava": (r"llava", None),
    "pixtral": (r"pixtral", None),
    "falcon_h1": (r"falcon-h1.*instruct", "tiiuae/Falcon-H1-0.5B-Instruct"),
    "phi_35": (r"phi-3\.5", "microsoft/Phi-3.5-mini-instruct"),
    "phi_4": (r"phi-4", "microsoft/phi-4"),
    "cohere": (r"command|aya", None),
    "jamba": (r"jamba-1", None),
    "deepseek_v2": (r"deepseek-v2.*chat", "deepseek-ai/DeepSeek-V2-Lite-Chat"),
    "deepseek_v3": (r"deepseek-v3", "deepseek-ai/DeepSeek-V3"),
}
"""axolotl's copies of a family's template: the models that have it, and one to borrow it from."""
_USUAL_TURN_KEYS = {
    "role": ("role", "from"),
    "content": ("content", "value"),
    "reasoning": ("reasoning_content", "thinking"),
}
_USUAL_ROLES = {"user": ("user", "human"), "assistant": ("assistant", "gpt")}
_PAIRS = "chat_template.default", "chat_template.argilla_chat"

Source = dict[str, Any]


def translate(keys: Keys, into: Translation, located: Callable[[str], str]) -> None:
    is_dpo = _task(keys, into)
    template = keys.take(str, "chat_template"), keys.take(str, "chat_template_jinja")
    templates: set[tuple[str | None, str | None]] = set()

    def sources(name: str) -> list[Source]:
        found = []
        for number, entry in enumerate(keys.take(list[dict[str, Any]], name) or ()):
            own = Keys(entry, into, f"{name}[{number}].")
            own_template = own.take(str, "chat_template"), own.take(str, "chat_template_jinja")
            if "chat_template" in str(entry.get("type")):
                templates.add(own_template if own_template[0] else template)
            reading = _reading(own, into, is_dpo)
            found += [place | reading for place in _places(own, located)]
            other_keys.settle(own)
        return found

    is_missing = not (keys.left.get("datasets") or keys.left.get("pretraining_dataset"))
    if is_missing:
        keys.refuse("datasets", "it is missing")
    training, held_out = sources("datasets"), sources("test_datasets")
    if len(templates) > 1:
        keys.refuse("datasets", "a run has one chat template. Name the same for each data set")
    if templates:
        _template(keys, into, *templates.pop(), located)
    elif training and all(source.get("chat_template") for source in training):
        into.set("data.chat_template", "alpaca")
        training, held_out = (
            [_without(source, "chat_template") for source in own] for own in (training, held_out)
        )
    _held_out(keys, into, training, held_out)
    for key, value in training[0].items() if len(training) == 1 else [("mix", training)]:
        into.set(f"data.{key}", value)
    into.set("data.max_length", keys.take(int, "sequence_len") or _AXOLOTLS_LENGTH)
    are_cut = keys.take(str, "excess_length_strategy") == "truncate"
    if not (are_cut or any("text" in source.get("columns", ()) for source in training)):
        into.set("data.long_rows", "drop")
    if keys.take(bool, "train_on_inputs") and not is_dpo:
        into.set("data.train_on", "all")
        if "data.chat_template" not in into.recipe or into.recipe["data.chat_template"] != "alpaca":
            into.remark("data.train_on", "The tokens that frame a turn are targets too.")


def _without(source: Source, *names: str) -> Source:
    return {key: value for key, value in source.items() if key not in names}


def _task(keys: Keys, into: Translation) -> bool:
    """Whether it is DPO."""
    kind = keys.take(str, "rl")
    if kind == "dpo":
        into.set("task", "dpo")
        into.set("dpo.beta", keys.take(float, "rl_beta", "dpo_beta"), 0.1)
        into.set("dpo.ends_at_eos", True)
        if keys.left.get("dpo_loss_type") in ("sigmoid", ["sigmoid"]):
            keys.has_no_effect("dpo_loss_type")
    elif kind == "grpo":
        keys.refuse("rl", "write a recipe with task: grpo, which takes the same reward functions")
    elif kind:
        keys.refuse("rl", f"Skerry has dpo and grpo. For {kind}, run a script with task: custom")
    return kind == "dpo"


def _places(keys: Keys, located: Callable[[str], str]) -> list[Source]:
    """Local `data_files` are a source each."""
    path, files = keys.take(str, "path"), keys.take_list("data_files")
    keys.take(str, "ds_type")
    split = keys.take(str, "split")
    place = {"split": None if split == "train" else split}
    place |= {"subset": keys.take(str, "name"), "revision": keys.take(str, "revision")}
    place = {key: value for key, value in place.items() if value}
    if path is None:
        keys.refuse("path", "it is missing")
        return []
    is_on_hub = not os.path.isabs(located(path)) and re.fullmatch(r"[\w.-]+/[\w.-]+", path)
    if files and not is_on_hub:
        return [{"path": located(file), **place} for file in files]
    return [{"path": located(path), **place, **({"files": files} if files else {})}]


def _reading(keys: Keys, into: Translation, is_dpo: bool) -> Source:
    """How a data set's rows are read, by its `type`."""
    kind = keys.take(object, "type")
    if kind in (_PAIRS if is_dpo else ["chat_template"]):
        return _chat(keys, is_dpo)
    if kind == "alpaca" and not is_dpo:
        return {"chat_template": "alpaca"}
    if kind == "completion" and not is_dpo:
        into.remark(
            "data.max_length",
            "A longer text is cut, where axolotl splits it. Skerry splits only .txt files.",
        )
        return {"columns": {"text": keys.take(str, "field") or "text"}}
    if kind is not None:
        known = " and ".join(_PAIRS) if is_dpo else "alpaca, chat_template and completion"
        keys.refuse("type", f"Skerry imports {known}. Convert the rows of {str(kind)[:40]} to one")
    elif is_dpo:
        keys.refuse("type", f"set it to {_PAIRS[0]}")
    return {}


def _chat(keys: Keys, is_dpo: bool) -> Source:
    names = {"messages": "field_messages", "tools": "field_tools", "system": "field_system"}
    names |= {"chosen": "field_chosen", "rejected": "field_rejected"} if is_dpo else {}
    columns = {column: keys.take(str, name) or column for column, name in names.items()}
    mapped = keys.take(dict[str, str], "message_property_mappings") or {}
    turn_keys = {
        "role": keys.take(str, "message_field_role") or mapped.pop("role", "role"),
        "content": keys.take(str, "message_field_content") or mapped.pop("content", "content"),
        "reasoning": keys.take(str, "field_thinking") or "thinking",
    }
    keys.take(str, "template_thinking_key")  # Skerry finds which one the template takes.
    if unknown := [key for key in mapped if key not in (mapped[key], *turn_keys)]:
        keys.refuse("message_property_mappings", f"only role and content map, not {unknown[0]}")
    roles = {
        speaker: role
        for role, speakers in (keys.take(dict[str, list[str]], "roles") or {}).items()
        for speaker in speakers
        if speaker not in _USUAL_ROLES.get(role, (role,))
    }
    trained = {roles.get(role, role) for role in keys.take_list("roles_to_train")}
    if not trained <= {"assistant", "gpt"}:
        keys.refuse(
            "roles_to_train", "Skerry trains the assistant's turns, or with train_on_inputs all"
        )
    for name in ("train_on_eos", "train_on_eot"):
        if keys.take(str, name) not in (None, "turn"):
            keys.refuse(name, "Skerry trains the end of each answer that it trains. Set it to turn")
    if keys.take(str, "message_field_training") not in (None, "train", "training", "weight"):
        keys.refuse("message_field_training", "rename that key of the turns to `train`")
    found = {
        "columns": {column: own for column, own in columns.items() if own != column},
        "turn_keys": {
            key: own for key, own in turn_keys.items() if own not in _USUAL_TURN_KEYS[key]
        },
        "roles": roles,
    }
    return {key: value for key, value in found.items() if value}


def _template(
    keys: Keys, into: Translation, name: str | None, text: str | None, located: Callable[[str], str]
) -> None:
    key, model = "data.chat_template", str(into.recipe.get("model.name", ""))
    if text and name in (None, "jinja"):
        is_file = "{" not in text and os.path.isfile(located(text))
        into.template = None if is_file else text
        into.set(key, located(text) if is_file else None)
    elif name in _SAME_TEXT:
        into.set(key, _SAME_TEXT[name])
    elif name in _OF_A_FAMILY:
        family, lender = _OF_A_FAMILY[name]
        if re.search(family, model, re.IGNORECASE) or lender is None:
            into.remark("data", f"The model's own chat template stands in for axolotl's {name}.")
        else:
            into.set(key, lender)
            into.remark(key, f"That model's template stands in for axolotl's {name}.")
    elif name and name.startswith("tokenizer_default_fallback"):
        into.remark("data", "If the model has no chat template, name one in chat_template.")
    elif name not in (None, "tokenizer_default"):
        advice = f"Skerry lacks {name}. Set it to jinja, and name its file in chat_template_jinja"
        keys.refuse("chat_template", advice)


def _held_out(keys: Keys, into: Translation, training: list[Source], own: list[Source]) -> None:
    size = keys.take(float, "val_set_size") or 0
    if own and training:
        places = "path", "split", "revision"
        if len(own) > 1 or _without(own[0], *places) != _without(training[0], *places):
            keys.refuse("test_datasets", "name one, with the format of the first of `datasets`")
        training[0] |= {"eval_path": own[0]["path"]}
        training[0] |= {"eval_split": own[0]["split"]} if "split" in own[0] else {}
        into.set("data.holdout_rows", 0 if len(training) > 1 else None)
    elif 0 < size < 1:
        into.set("data.holdout_share", size)
    else:
        into.set("data.holdout_rows", round(size / max(1, len(training))))
    if not (own or size):
        into.remark("data.holdout_rows", "With no held-out rows, the run measures nothing.")
        for key in [key for key in into.recipe if key.startswith("eval.")]:
            del into.recipe[key]
