"""How hard this rank's device works, for the run's status."""

import contextlib
import resource
import sys
import time

import torch

_SAMPLE_SECONDS = 2.0
_SMOOTHING = 0.2


class Meter:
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
            unit = 1 if sys.platform == "darwin" else 1024
            self._peak_memory = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            return
        self._peak_memory = max(self._peak_memory, torch.cuda.max_memory_allocated(self._device))
        with contextlib.suppress(Exception):  # NVML has errors of its own, as on a MIG slice.
            busy = torch.cuda.utilization(self._device) / 100
            last = busy if self._gpu_use is None else self._gpu_use
            self._gpu_use = last + _SMOOTHING * (busy - last)
