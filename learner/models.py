"""Loading a transformers model and its tokenizer, and putting an adapter on it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ..common.errors import SkerryError, first_line
from ..common.recipe import Recipe, Tuning


@dataclass(frozen=True)
class Base:
    """A folder, or a Hub id at one commit."""

    name: str
    revision: str | None
    trust_remote_code: bool
    """Only ever from this machine's own command line."""

    @classmethod
    def find(cls, name: str, revision: str | None, trust_remote_code: bool) -> "Base":
        transformers.logging.disable_progress_bar()
        if Path(name).is_dir():
            return cls(name, None, trust_remote_code)
        with _loading(name):
            config = transformers.utils.cached_file(name, "config.json", revision=revision)
        return cls(name, Path(config).parent.name, trust_remote_code)

    def load(self, kind: Any, **options: Any) -> Any:
        with _loading(self.name):
            return kind.from_pretrained(
                self.name,
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
                **options,
            )

    def tokenizer(self) -> Any:
        return self.load(transformers.AutoTokenizer)

    def config(self) -> Any:
        return self.load(transformers.AutoConfig)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise SkerryError(
                f"The model {name} runs its own code. To allow that, pass --trust-remote-code."
            ) from None
        raise SkerryError(
            f"Cannot load the model {name} (model.name): {first_line(error)}"
        ) from None


def build(recipe: Recipe, base: Base, frozen_dtype: torch.dtype) -> Any:
    """The model on the CPU, the same on every learner. What trains is float32."""
    assert recipe.model is not None
    torch.manual_seed(recipe.train.seed)
    kind, is_full = transformers.AutoModelForCausalLM, recipe.tuning.method == "full"
    if recipe.model.init == "random":
        with _loading(base.name):
            return kind.from_config(
                base.config(), dtype=torch.float32, trust_remote_code=base.trust_remote_code
            )
    model = base.load(kind, dtype=torch.float32 if is_full else frozen_dtype)
    return model if is_full else _with_adapter(model, recipe.tuning, base)


def _with_adapter(model: Any, tuning: Tuning, base: Base) -> Any:
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=tuning.alpha or 2 * tuning.rank,
        lora_dropout=tuning.dropout,
        target_modules=list(tuning.targets) if tuning.targets else "all-linear",
    )
    try:
        return peft.get_peft_model(model, config, revision=base.revision)
    except ValueError as error:
        raise SkerryError(f"tuning.targets does not fit {base.name}: {first_line(error)}") from None
