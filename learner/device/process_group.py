"""Starts a learner's process group, and ends all ranks soon after one has died."""

import contextlib
import datetime
import logging
import os
import threading
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from skerry.common.errors import EXIT_RETRYABLE, RetryableError, first_line
from . import placement
from .memory import DeviceMemory, is_out_of_memory, memory_of
from .ranks import Ranks, choose_for_gloo

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5
_LEAST_SILENCE_SECONDS = 10.0
_GRACE_SECONDS = 5.0


@contextlib.contextmanager
def joined(silence_seconds: float) -> Iterator[tuple[Ranks, DeviceMemory]]:
    """The process exits if another rank is silent for that long."""
    device = placement.local_device()
    memory = memory_of(device)
    memory.keep_to_share()
    try:
        with contextlib.ExitStack() as stack:
            if int(os.environ.get("WORLD_SIZE", 1)) > 1:
                choose_for_gloo()
                dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
                stack.enter_context(_watched(max(silence_seconds, _LEAST_SILENCE_SECONDS)))
                # NCCL takes its buffers at the first collective. Later, the memory may be gone.
                dist.all_reduce(torch.zeros(1 << 20, device=device))
            yield Ranks(), memory
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RetryableError(
            f"Out of memory outside a pass: {first_line(error)} Free the device of other "
            "processes, or set train.anchor: cpu or a lower train.micro_batch_size."
        ) from None
    if dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def _watched(silence_seconds: float) -> Iterator[None]:
    """A heartbeat among the ranks, in a thread.

    torchrun ends a machine's workers when one dies, but tells no other machine. The collectives'
    own time-outs must stay long, since a live rank may download or compile for many minutes.
    """
    dist.barrier(dist.new_group(backend="gloo"))  # The short time-out also binds the connecting.
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=silence_seconds))
    ending, has_failed = threading.Event(), False

    def beat() -> None:
        with contextlib.suppress(RuntimeError):
            while True:
                votes = torch.tensor([int(ending.wait(_BEAT_SECONDS)), int(has_failed)])
                dist.all_reduce(votes, group=group)
                ended, failed = votes.tolist()
                if failed:
                    break
                if ended == dist.get_world_size():
                    return
                if ending.is_set():
                    time.sleep(_BEAT_SECONDS / 10)
        # A rank that is about to report an error of its own gets the time to do so.
        if not ending.wait(_GRACE_SECONDS):
            log.error("error: Another rank of this learner has failed, or does not answer.")
            os._exit(EXIT_RETRYABLE)

    thread = threading.Thread(target=beat, name="skerry-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    except BaseException:
        has_failed = True
        raise
    finally:
        ending.set()
        thread.join()
