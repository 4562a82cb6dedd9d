"""As `quality.py`, on the top layers of SmolLM2-135M and GSM8K, with one seed and usual rates."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.quality import FLEETS, print_row
from benchmarks.results import METHODS, Results
from testbed import top_layers

USUAL_RATES = {"Full": 2e-5, "LoRA": 2e-4}
CHOSEN = "Speeds 1:1:2:4, kills", "All a step away"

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
    for fleet in CHOSEN:
        it = results.cell(task, USUAL_RATES[name], replace(FLEETS[fleet], budget=1))
        print_row(name, fleet, f"{it.gap:+.2f}", f"{it.interval:.1f}", f"{it.speed_up:.1f}")
