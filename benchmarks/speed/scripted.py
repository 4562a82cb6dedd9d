"""Learners with the real link and replica, and no model: each sends the same noise every time."""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np

from skerry.common.config.run import Spec
from skerry.common.protocol.join import load_join
from skerry.common.tensors import codec, layout
from skerry.common.tensors.codec import Payload
from skerry.learner.client import bootstrap, transfers
from skerry.learner.client.link import Link
from skerry.learner.core.replica import Usage
from testbed.harness import wait_for
from .counters import counters


def noise(size):
    return np.resize(1e-3 * np.random.default_rng(0).standard_normal(1 << 22, np.float32), size)


def create(join, parameters):
    recipe = bootstrap.describe(join).run.recipe
    cut = layout.split(
        [layout.TensorSpec("w", (parameters // 1024, 1024))], recipe.fragments(parameters)
    )
    values = noise(max(cut.sizes))
    weights = [values[:size] for size in cut.sizes]
    bootstrap.create(join, 60, Spec(cut, tuple(map(codec.digest, weights)), 0), weights)
    pushes = {size: Payload.blank(recipe.sync.codecs[0], size) for size in cut.sizes}
    for size, push in pushes.items():
        codec.encode_difference(values[:size], np.zeros(size, np.float32), push)
    return bootstrap.describe(join), [pushes[size] for size in cut.sizes]


def learn(join, description, pushes, name, step_seconds, holds=True):
    link = Link(join, description, description.spec, name, [holds] * len(pushes))
    link.loaded([holds] * len(pushes), lambda size: np.empty(size, np.uint8))
    while True:
        link.stepped(1, step_seconds, None, True, Usage())
        for encode in link.next_plan(False, None, None)[0].encodes:
            link.encoded(encode, pushes[encode.fragment])
        time.sleep(step_seconds)


def time_transfers(direction, seen):
    """Notes the rate on the interface during each call of the real transfer."""
    real = getattr(transfers, ("upload", "fetch")[direction])

    def timed(*arguments):
        began, before = time.perf_counter(), counters("wan")[direction]
        *others, last = arguments

        def allocate(*what):
            """A fetch may wait for its round, so its time runs from the answer's header."""
            nonlocal began, before
            began, before = time.perf_counter(), counters("wan")[direction]
            return last(*what)

        result = real(*others, allocate if direction else last)
        seconds, size = time.perf_counter() - began, counters("wan")[direction] - before
        seen.append({"megabits": 8e-6 * size / seconds, "megabytes": size / 1e6})
        return result

    setattr(transfers, real.__name__, timed)


def main(join, parameters, learners, step_seconds, joiner_after=None, timed=False):
    join = load_join(join)
    run, up, down = create(join, parameters), [], []
    if timed:
        time_transfers(0, up), time_transfers(1, down)

    def start(name, holds):
        arguments = join, *run, name, step_seconds, holds
        threading.Thread(target=learn, args=arguments, daemon=True).start()

    for index in range(learners):
        start(f"learner-{index}", holds=True)
        time.sleep(step_seconds / learners)
    if joiner_after is not None:
        wait_for(lambda: Path(joiner_after).exists(), 3600)
        start("joiner", holds=False)
    wait_for(lambda: len(down) > 1, 3600)
    print("result", json.dumps({"up": up[:2], "down": down[:2]}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
