"""A user's own loop around `connect`, as a script or a thread. A sleep stands in for the GPU."""

import argparse
import json
import os
import threading
import time
from pathlib import Path

import torch

from skerry.learner import connect


class Toy(torch.nn.Module):
    """Each step moves the weights towards 1, with noise."""

    def __init__(self, size=1000, seed=0):
        super().__init__()
        self.random = torch.Generator().manual_seed(seed)
        self.weight = torch.nn.Parameter(torch.randn(size, generator=self.random))
        self.bias = torch.nn.Parameter(torch.randn(3, 5, generator=self.random))

    @torch.no_grad()
    def train_step(self, lr):
        for parameter in self.parameters():
            parameter += lr * (1 - parameter + torch.randn(parameter.shape, generator=self.random))

    def flat(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters()])


class ToyThread(threading.Thread):
    def __init__(self, join, name, model=None, lr=0.01, step_seconds=0.01, **options):
        super().__init__(name=name, daemon=True)
        self.model, self.lr, self.step_seconds = model or Toy(), lr, step_seconds
        self._join, self._options = join, options
        self.fleet = self.error = None
        self.steps, self.stop = 0, False
        self.before_step = lambda: None
        self.start()

    def run(self):
        try:
            with connect(self.model, self._join, name=self.name, **self._options) as self.fleet:
                while not self.fleet.finished and not self.stop:
                    self.before_step()
                    self.model.train_step(self.lr)
                    time.sleep(self.step_seconds)
                    self.steps += 1
                    self.fleet.step(tokens=10, loss=1 / self.steps)
        except Exception as error:
            self.error = error

    def finish(self):
        self.join(120)
        assert not self.is_alive() and self.error is None, self.error
        return self

    def leave(self):
        self.stop = True
        return self.finish()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("join")
    parser.add_argument("name")
    parser.add_argument("--size", type=int, default=1000)
    parser.add_argument("--step-seconds", type=float, default=0.02)
    parser.add_argument("--slow-from", type=int, help="steps take twice as long from this one on")
    parser.add_argument("--times", type=Path, help="gets the time at which each step ended")
    parser.add_argument("--syncer")
    args = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.init_process_group("gloo")
    model, times = Toy(args.size), []
    with connect(model, args.join, name=args.name, syncer=args.syncer) as fleet:
        while not fleet.finished:
            model.train_step(0.01)
            is_slow = args.slow_from is not None and len(times) >= args.slow_from
            time.sleep(args.step_seconds * (1 + is_slow))
            fleet.step(tokens=10, loss=1 / (1 + len(times)))
            times.append(time.time())
    if args.times:
        args.times.write_text(json.dumps(times))
    print(f"sum {model.flat().double().sum().item()!r}\n", end="", flush=True)


if __name__ == "__main__":
    main()
