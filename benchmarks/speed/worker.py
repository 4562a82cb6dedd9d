"""One replica of any of the systems. It runs in torchft's environment too, so it imports late.

A sleep stands in for the GPU's step. Gaussian noise, which compresses worst, is the work: it is
added to each fragment once between two syncs.
"""

import json
import os
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from .counters import counters

TENSORS = 4


def alone(model, _job):
    steps = 0

    def step():
        nonlocal steps
        steps += 1
        return [0] if steps % 6 == 0 else []

    return step


def ddp(model, job):
    address = f"tcp://{job.first}:29500"
    dist.init_process_group("gloo", init_method=address, rank=job.index, world_size=2)
    gradient = torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def step():
        """DDP may hide its all-reduce behind the whole step, and is given that here."""
        work = dist.all_reduce(gradient, dist.ReduceOp.AVG, async_op=True)
        time.sleep(job.step_seconds)
        work.wait()
        return list(range(job.fragments))

    return step


def skerry(model, job):
    from skerry.learner import connect

    fleet = connect(model, job.join, name=f"learner-{job.index}")

    def step():
        fleet.step(tokens=1)
        return [encode.fragment for encode in fleet._plan.encodes]

    return step


def torchft(model, job):
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    if job.index == 0:
        job.lighthouse = LighthouseServer(bind=f"{job.own}:29510", min_replicas=2)
    job.store = dist.TCPStore(job.own, 0, is_master=True, wait_for_workers=False)
    patience = timedelta(seconds=120)
    manager = Manager(
        pg=ProcessGroupGloo(timeout=patience),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=2,
        use_async_quorum=False,
        timeout=patience,
        rank=0,
        world_size=1,
        store_addr=job.own,
        store_port=job.store.port,
        lighthouse_addr=f"http://{job.first}:29510",
        replica_id=f"replica-{job.index}",
        hostname=job.own,
        init_sync=False,
    )
    width = TENSORS // job.fragments
    parts = [model[first : first + width] for first in range(0, TENSORS, width)]
    inner = torch.optim.SGD(model.parameters(), 0.1)  # There are no gradients: only its hooks work.
    outer = [torch.optim.SGD(it.parameters(), 0.7, 0.6, nesterov=True) for it in parts]
    DiLoCo(manager, parts, inner, outer, job.interval, pin_memory=False, **job.options).__enter__()

    def step():
        before = manager.current_step()
        inner.step()
        return [round_ % job.fragments for round_ in range(before, manager.current_step())]

    return step


def main(job):
    torch.manual_seed(0)
    rows = job.parameters // TENSORS // 1024
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, rows, bias=False) for _ in range(TENSORS)))
    torch.manual_seed(1 + job.index)
    noise, width = 1e-3 * torch.randn(rows, 1024), TENSORS // job.fragments
    step = {it.__name__: it for it in (alone, ddp, skerry, torchft)}[job.system](model, job)
    synced, rounds, steps, blocked, marks = list(range(job.fragments)), 0, 0, 0.0, []
    while len(marks) < job.warm_up + job.syncs + 1:
        began = time.perf_counter()
        for fragment in synced:
            for layer in model[fragment * width : (fragment + 1) * width]:
                layer.weight.data += noise
        if job.system != "ddp":
            time.sleep(max(0.0, began + job.step_seconds - time.perf_counter()))
        began = time.perf_counter()
        synced = step()
        blocked += time.perf_counter() - began
        rounds, steps = rounds + len(synced), steps + 1
        if rounds >= job.fragments * (len(marks) + 1):
            marks.append((time.perf_counter(), steps, blocked, *counters(job.interface)))
    seconds, steps, blocked, up, down = (
        (last - first) / job.syncs
        for first, last in zip(marks[job.warm_up], marks[-1], strict=True)
    )
    parameters = TENSORS * noise.numel()
    result = {"sync_seconds": seconds, "interval": steps, "steps_per_second": steps / seconds}
    result |= {"blocked_seconds": blocked, "up": up / parameters, "down": down / parameters}
    print("result", json.dumps(result), flush=True)
    while True:  # The other replica may still be measuring.
        time.sleep(job.step_seconds)
        step()


if __name__ == "__main__":
    arguments = SimpleNamespace(**json.loads(sys.argv[1]))
    os.environ["GLOO_SOCKET_IFNAME"] = arguments.interface
    main(arguments)
