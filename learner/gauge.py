"""What a device's memory holds."""

import os

import psutil
import torch


class Gauge:
    """The host's, where running out ends the process: there is nothing to measure against."""

    can_probe = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def capacity(self) -> int:
        return psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def peak(self) -> int:
        """Since the last `release`."""
        return 0

    def retries(self) -> int:
        """How often the allocator has had to free its cache to go on."""
        return 0

    def release(self) -> None:
        """Give cached memory back, and start a new peak."""


class CudaGauge(Gauge):
    can_probe = True

    def capacity(self) -> int:
        """Without what other processes hold."""
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def retries(self) -> int:
        return int(torch.cuda.memory_stats(self.device).get("num_alloc_retries", 0))

    def release(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)


def gauge_for(device: torch.device) -> Gauge:
    return CudaGauge(device) if device.type == "cuda" else Gauge(device)
