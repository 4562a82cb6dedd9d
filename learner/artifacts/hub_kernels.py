"""Keeps the libraries from downloading kernels, unless the recipe has `model.kernels: true`.

On a GPU, transformers fetches them from the Hub as it loads a model, and at each `model.train()`.
That fails with no internet, needs a C compiler, and runs code from branches that move.
"""

import contextlib
import functools
import importlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn

from skerry.common.errors import SkerryError, first_line


@contextlib.contextmanager
def by_default(is_on: bool) -> Iterator[None]:
    """Decides for every `from_pretrained` that does not say, also in a pipeline or a script."""
    owner = transformers.PreTrainedModel
    stock = vars(owner)["from_pretrained"]
    owner.from_pretrained = classmethod(functools.partial(stock.__func__, use_kernels=is_on))
    try:
        yield
    finally:
        owner.from_pretrained = stock


def turn_on(model: nn.Module) -> None:
    """Gives a model on its device the Hub's kernels, for both training and evaluation."""
    was_training = model.training
    try:
        model.use_kernels = True  # type: ignore[assignment]
        model.train(not was_training).train(was_training)
    except Exception as error:  # The Hub, the loader and the compiler each fail in their own way.
        raise SkerryError(
            f"model.kernels: the Hub's kernels do not load: {first_line(error)} Learners need "
            "the internet and a C compiler for them. Or set model.kernels: false."
        ) from None


def import_bitsandbytes() -> None:
    """Imports it before peft does, and without the kernel that it would fetch for some CPUs.

    That kernel has no gradient, so Skerry never calls it.
    """
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    loader, modules["kernels"] = modules.get("kernels"), None  # None makes its import fail.
    with contextlib.suppress(Exception):  # Whatever needs it will say that it is missing or broken.
        importlib.import_module("bitsandbytes")
    del modules["kernels"]
    if loader:
        modules["kernels"] = loader
