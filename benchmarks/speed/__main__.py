"""Runs the suite, and writes results.json, table.md and speed.png. It needs a quiet machine."""

import argparse
import json
import os
from pathlib import Path

from benchmarks import round_cost
from . import goodput, peers, scale, summary


def kernels():
    yield "one core", round_cost.measure()
    yield "all cores", round_cost.measure(all_cores=True)


PARTS = {
    part.__name__: part
    for part in (
        *(kernels, peers.slow_link, peers.shortest_interval, peers.blocked_time, peers.serial_sync),
        *(scale.long_link, scale.size, scale.memory, scale.fleet, goodput.goodput),
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--only", nargs="*", choices=PARTS, help="keep the folder's other results")
args = parser.parse_args()
if os.geteuid():
    parser.error("it needs root, to make network namespaces")
args.folder.mkdir(parents=True, exist_ok=True)
path = args.folder / "results.json"
results = json.loads(path.read_text()) if args.only is not None and path.exists() else {}
for name in PARTS if args.only is None else args.only:
    results[name] = {}
    for case, result in PARTS[name]():
        results[name][case] = result
        print(name, case, json.dumps(result), sep=": ", flush=True)
    path.write_text(json.dumps(results, indent=2))
if results.keys() == PARTS.keys():
    print(summary.write(args.folder, results))
