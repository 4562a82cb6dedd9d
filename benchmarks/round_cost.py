"""What one round costs the syncer's kernels, in memcpys of the same parameters.

Both sides run on one thread, unless `--all-cores` frees the merge, and on memory that is already
mapped. The round is the validation of each push, the merge, the outer step and the encoding of the
broadcast.
"""

import argparse
import json
import statistics
import time
from unittest import mock

import numpy as np

from skerry.common.tensors import codec, thread_pool
from skerry.common.tensors.codec import FragmentState, Payload


def measure(parameters=32_000_000, learners=4, name="int4", repeats=9, all_cores=False):
    random = np.random.default_rng(0)
    state = FragmentState.starting_at(random.standard_normal(parameters, np.float32))
    pushes = []
    for _ in range(learners):
        moved = state.master + 0.01 * random.standard_normal(parameters, np.float32)
        pushes.append((1 / learners, Payload.blank(name, parameters)))
        codec.encode_difference(moved, state.master, pushes[-1][1])
    broadcast = Payload.blank(name, parameters)
    work = {
        "memcpy": lambda: np.copyto(moved, state.master),
        "validate": lambda: [codec.root_mean_square(push) for _, push in pushes],
        "merge": lambda: codec.outer_step(state, pushes, 0.7, 0.6, broadcast),
    }
    seconds = {key: [] for key in work}
    for _ in range(repeats + 1):
        for key, call in work.items():
            started = time.perf_counter()
            with mock.patch.object(
                thread_pool, "usable", thread_pool.usable if all_cores else lambda: 1
            ):
                call()
            seconds[key].append(time.perf_counter() - started)
    ms = {key: 1000 * statistics.median(values[1:]) for key, values in seconds.items()}
    return {
        "codec": name,
        **{f"{key}_ms": round(value, 1) for key, value in ms.items()},
        "memcpys_per_round": round((ms["validate"] + ms["merge"]) / ms["memcpy"], 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=32_000_000)
    parser.add_argument("--learners", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--codecs", nargs="+", default=["int4"])
    parser.add_argument("--all-cores", action="store_true")
    args = parser.parse_args()
    for name in args.codecs:
        print(
            json.dumps(measure(args.parameters, args.learners, name, args.repeats, args.all_cores))
        )
