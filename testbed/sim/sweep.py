"""Runs the seeds that the command line names, from its first number up to its second."""

import logging
import sys
from collections import Counter


def sweep(run):
    logging.disable(logging.WARNING)
    total, failures = Counter(), 0
    seeds = range(int(sys.argv[1]), int(sys.argv[2]))
    for seed in seeds:
        try:
            total += run(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error!r:.250}", flush=True)
    print(f"{len(seeds)} seeds, {failures} violations: {dict(total)}")
    sys.exit(failures > 0)
