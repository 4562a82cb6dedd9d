"""Reads a device's capacity, peak memory and utilization."""

import contextlib
import os
import re
import time
from pathlib import Path

import psutil
import torch

from skerry.common.errors import SkerryError
from skerry.common.process.hardware import SHARERS_VARIABLE

_OUT_OF_MEMORY = re.compile(
    r"out of memory|(CUBLAS|CUDNN)_STATUS_\w*ALLOC\w*_FAILED|Failed to CUDA calloc|allocate memory"
)


def is_out_of_memory(error: Exception) -> bool:
    """Whether memory ran out, in torch's allocator or in cuBLAS, cuDNN or NCCL."""
    is_worded_so = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return isinstance(error, torch.OutOfMemoryError) or bool(is_worded_so)


def _sharers() -> int:
    if not (text := os.environ.get(SHARERS_VARIABLE, "1")).isdecimal() or not int(text):
        raise SkerryError(f"{SHARERS_VARIABLE} must be a number of learners, not {text[:20]!r}.")
    return int(text)


class DeviceMemory:
    """Host memory. It cannot be probed, since running out ends the process."""

    can_probe = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def capacity(self) -> int:
        return psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def keep_to_share(self) -> None:
        """Limits this process to its fraction of a device that several learners share."""

    def peak(self) -> int:
        """The peak bytes since the last `release`."""
        return 0

    def retries(self) -> int:
        """How often the allocator has had to free its cache to go on."""
        return 0

    def release(self) -> None:
        """Give cached memory back, and start a new peak."""


class CudaMemory(DeviceMemory):
    can_probe = True

    def capacity(self) -> int:
        """The usable bytes, less what other processes hold and other learners will take."""
        free, total = torch.cuda.mem_get_info(self.device)
        return min(total // _sharers(), free + torch.cuda.memory_reserved(self.device))

    def keep_to_share(self) -> None:
        if _sharers() > 1:
            torch.cuda.set_per_process_memory_fraction(1 / _sharers(), self.device)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def retries(self) -> int:
        return int(torch.cuda.memory_stats(self.device).get("num_alloc_retries", 0))

    def release(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)


def memory_of(device: torch.device) -> DeviceMemory:
    return CudaMemory(device) if device.type == "cuda" else DeviceMemory(device)


_SAMPLE_SECONDS = 2.0
_SMOOTHING = 0.2


class UsageMeter:
    def __init__(self, device: torch.device) -> None:
        self._device, self._sampled_at = device, -_SAMPLE_SECONDS
        self._peak_memory = 0
        self._gpu_use: float | None = None

    def read(self) -> tuple[int, float | None]:
        """The peak memory in bytes, and the share of the time in which the GPU is busy."""
        if time.monotonic() - self._sampled_at >= _SAMPLE_SECONDS:
            self._sampled_at = time.monotonic()
            self._sample()
        return self._peak_memory, self._gpu_use

    def _sample(self) -> None:
        if self._device.type != "cuda":
            # getrusage would count the peak of the process that started this one.
            with contextlib.suppress(OSError, IndexError):
                status = Path("/proc/self/status").read_text()
                self._peak_memory = 1024 * int(status.partition("VmHWM:")[2].split()[0])
            return
        self._peak_memory = max(self._peak_memory, torch.cuda.max_memory_allocated(self._device))
        with contextlib.suppress(Exception):  # NVML has errors of its own, as on a MIG slice.
            busy = torch.cuda.utilization(self._device) / 100
            last = busy if self._gpu_use is None else self._gpu_use
            self._gpu_use = last + _SMOOTHING * (busy - last)
