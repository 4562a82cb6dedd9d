"""As `quality.py`, on the top layers of SmolLM2-135M and GSM8K, with 8 learners and one seed."""

import argparse
from pathlib import Path

from benchmarks.quality import METHODS, Results, mean_rule
from testbed import top_layers
from testbed.tiny_fleet import Arm

USUAL_RATES = {"Full": 2e-5, "LoRA": 2e-4}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("gsm8k", type=Path, help="the folder with train.jsonl and test.jsonl")
parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
args = parser.parse_args()
results, cache = Results(args.folder, seeds=[0]), args.folder / "top.pt"
if not cache.exists():
    top_layers.write_cache("HuggingFaceTB/SmolLM2-135M", args.gsm8k, cache)
for name in args.only:
    task = top_layers.TopLayers("", METHODS[name], str(cache), top_layers.ROWS // 8, batch=8)
    results.row(f"{name}, default", task, Arm((1,) * 8, budget=1))
    usual = USUAL_RATES[name]
    results.row(f"{name}, default at {usual}", task, Arm((1,) * 8, budget=1), lr=usual)
    results.row(f"{name}, mean of int4", task, Arm((1,) * 8, **mean_rule(24)))
