"""Keeps tensors in temporary files, so that a process can handle a model larger than memory."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from skerry.common.config.cache import cache_folder

_C_LIBRARY = ctypes.CDLL(None)
_SMALL_BYTES = 1 << 16
_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A file-backed tensor, whose pages the kernel drops when memory runs short."""
    count = torch.Size(shape).numel()
    if count * dtype.itemsize < _SMALL_BYTES:
        return torch.empty(tuple(shape), dtype=dtype)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix="spill-", dir=cache_folder()) as file:
        if hasattr(os, "posix_fallocate"):  # A full disk is then an error, and not a SIGBUS.
            os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype).view(tuple(shape))


def copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    _return_free_memory()
    return empty(tensor.shape, dtype or tensor.dtype).copy_(tensor.detach())


def _return_free_memory() -> None:
    """Has glibc return what torch has freed.

    Over a whole model that adds up to most of its size.
    """
    if trim := getattr(_C_LIBRARY, "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def loaded_weights(writable: bool) -> Iterator[None]:
    """Keeps what `from_pretrained` loads out of memory.

    A weight that it takes as it is stays a view of the checkpoint's file, unless it must be
    `writable`. One that it converts is spilled as soon as it is made.
    """
    seen: set[int] = set()

    def spill(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if parameter.device.type != "cpu" or parameter.data_ptr() in seen:
            return
        if writable or not _is_in_a_checkpoint(parameter.data_ptr()):
            parameter.data = copy(parameter)
        seen.add(parameter.data_ptr())

    # Loader threads would run ahead, and hold every converted weight at once.
    was_set = _SERIAL_LOADING in os.environ
    os.environ.setdefault(_SERIAL_LOADING, "1")
    try:
        with nn.modules.module.register_module_parameter_registration_hook(spill):
            yield
    finally:
        if not was_set:
            del os.environ[_SERIAL_LOADING]


def _is_in_a_checkpoint(address: int) -> bool:
    """Whether this memory is mapped from a file. Without /proc, it is taken to be."""
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps") as maps:
        for line in maps:
            span, _, _, _, inode, *_ = line.split()
            start, stop = (int(part, 16) for part in span.split("-"))
            if start <= address < stop:
                return inode != "0"
    return True
