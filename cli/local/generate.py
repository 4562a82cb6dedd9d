"""`skerry generate`: has a run's model or an export answer prompts, or chat."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from skerry.common.errors import SkerryError, printable
from skerry.learner.artifacts.base import Base
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.data.chat_template import Template, said
from skerry.learner.data.picture_refs import PICTURE
from skerry.learner.data.turns import Turn
from skerry.learner.device import placement
from skerry.learner.tasks.custom import export as custom
from skerry.learner.tasks.language.generation import Speaker
from skerry.learner.tasks.language.task import LanguageTask
from skerry.learner.tasks.registry import task_for
from .results import open_target


@dataclass(frozen=True)
class Asking:
    with_base: bool = False
    system: str | None = None
    max_new_tokens: int = 256
    temperature: float = 0.0
    as_json: bool = False
    trust_remote_code: bool = False
    images: Sequence[str] = ()


def generate(target: Path, prompts: Sequence[str], how: Asking) -> None:
    """Prints each prompt's answer.

    With no prompts, each line of the input is a turn of one chat.
    """
    if missing := [at for at in how.images if "://" not in at and not os.path.isfile(at)]:
        raise SkerryError(f"--image: there is no file {missing[0]}.")
    speakers = _speakers(target, how)
    opening = [said("system", how.system)] if how.system else []
    chats: dict[str, list[Turn]] = dict.fromkeys(speakers, opening)
    for number, prompt in enumerate(prompts or _typed()):
        answers, question = {}, said("user", prompt)
        if how.images and (prompts or number == 0):  # A chat keeps them from its first turn.
            places = [at if "://" in at else os.path.abspath(at) for at in how.images]
            question = said("user", PICTURE * len(places) + prompt, pictures=places)
        for name, speaker in speakers.items():
            turns = [*(opening if prompts else chats[name]), question]
            answers[name] = speaker.answer(turns, how.max_new_tokens, how.temperature)
            chats[name] = [*turns, said("assistant", answers[name])]
        if how.as_json:
            print(json.dumps({"prompt": prompt, **answers}), flush=True)
            continue
        lines = [f"> {prompt}"] if len(prompts) > 1 else []
        labels = {"answer": "tuned: " if how.with_base else "", "base_answer": "base:  "}
        lines += [labels[name] + answer for name, answer in answers.items()]
        print(printable("\n".join(lines)), flush=True)


def _typed() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _speakers(target: Path, how: Asking) -> dict[str, Speaker]:
    inputs, what = open_target(target, how.trust_remote_code)
    if inputs and inputs.run.recipe.kind.is_language:
        if isinstance(what, Trained):
            template = what.spec.chat_template
        else:
            is_plain = inputs.run.recipe.data and inputs.run.recipe.data.chat_template == "none"
            saved = Base(str(what), None, how.trust_remote_code).stock_tokenizer().chat_template
            template = None if is_plain else saved
        task = task_for(inputs)
        assert isinstance(task, LanguageTask)
        if how.with_base and task.recipe.value_of("model.name") == str(target):
            raise SkerryError(f"The base model of {target} is not on this machine.")
        found = {"answer": task.speaker(what, template)}
        return found | ({"base_answer": task.speaker(None, template)} if how.with_base else {})
    if inputs and not inputs.run.recipe.kind.has_own_loop:
        raise SkerryError("generate needs a language model. For pictures, see `export --sample`.")
    if isinstance(what, Path):
        return _stock_speakers(what, how)
    with tempfile.TemporaryDirectory() as folder:
        custom.export(what, Path(folder), ExportOptions(trust_remote_code=how.trust_remote_code))
        return _stock_speakers(Path(folder), how)


def _stock_speakers(folder: Path, how: Asking) -> dict[str, Speaker]:
    """Loads a folder that is not from a built-in task, with stock transformers or peft."""
    import peft

    own, adapter = Base(str(folder), None, how.trust_remote_code), folder / "adapter_config.json"
    if not (folder / "tokenizer_config.json").exists():
        raise SkerryError("generate needs a language model with its tokenizer.")
    if how.with_base and not adapter.exists():
        raise SkerryError("--base needs an adapter, or a run of a built-in task.")
    base = own
    if adapter.exists():
        config = peft.PeftConfig.from_pretrained(folder)
        base = Base.find(config.base_model_name_or_path, config.revision, how.trust_remote_code)
    shaped = (
        Base(str(folder / "base"), None, own.trust_remote_code)
        if (folder / "base").exists()
        else base
    )
    kind = getattr(transformers, (shaped.config().architectures or [""])[0], None)
    if kind and not kind.can_generate():
        raise SkerryError(f"A {kind.__name__} writes no text.")
    tokenizer, device = own.stock_tokenizer(), placement.local_device()
    template = Template(tokenizer, None, set()) if tokenizer.chat_template else None

    def speaker(is_tuned: bool) -> Speaker:
        model = base.load(kind or transformers.AutoModelForCausalLM, dtype="auto")
        if is_tuned and adapter.exists():
            model = peft.PeftModel.from_pretrained(model, folder)
        return Speaker(
            model.to(device).eval(), tokenizer, template, (), device, torch.float32, base.processor
        )

    return {"answer": speaker(True)} | ({"base_answer": speaker(False)} if how.with_base else {})
