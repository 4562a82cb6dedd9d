"""Answers the libraries' questions about the GPU as a real card would. Tensors stay on the CPU."""

import contextlib
import importlib
import types
from dataclasses import dataclass
from unittest import mock

import torch


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    gigabytes: int

    @property
    def has_flash(self):
        """And bfloat16."""
        return self.capability >= (8, 0)

    @property
    def dtype(self):
        return "bfloat16" if self.has_flash else "float16"


T4 = Card("T4", (7, 5), 15)
A100 = Card("A100", (8, 0), 80)
H100 = Card("H100", (9, 0), 80)
CARDS = T4, A100, H100


def patched(stack, replacements):
    for target, value in replacements.items():
        stack.enter_context(mock.patch(target, value))


@contextlib.contextmanager
def answering_as(card):
    """A learner computes on the CPU all the same. A download of a kernel fails, as if offline."""
    importlib.import_module("peft")  # With it bitsandbytes, which would load its CUDA library.
    major, minor = card.capability
    properties = types.SimpleNamespace(
        name=card.name, major=major, minor=minor, total_memory=card.gigabytes * 10**9
    )
    answers = {
        "torch.cuda.is_available": True,
        "torch.cuda.device_count": 1,
        "torch.cuda.current_device": 0,
        "torch.cuda.get_device_capability": card.capability,
        "torch.cuda.get_device_properties": properties,
        "torch.cuda.is_bf16_supported": card.has_flash,
        "torch.cuda.is_current_stream_capturing": False,
        "transformers.integrations.hub_kernels.get_device_type": "cuda",
        "transformers.quantizers.quantizer_mxfp4.get_current_accelerator": torch.device("cuda"),
        "transformers.quantizers.quantizer_mxfp4.is_triton_available": True,
        "skerry.learner.device.placement.local_device": torch.device("cpu"),
    }
    with contextlib.ExitStack() as stack:
        patched(stack, {name: lambda *_, it=it, **__: it for name, it in answers.items()})
        yield
