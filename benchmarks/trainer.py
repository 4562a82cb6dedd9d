"""One learner beside TRL's SFTTrainer, on the same model, rows and gradient.

    trainer.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data gsm8k/train.jsonl
    trainer.py --shapes 1b 8b      # models from a config, for a GPU

Each contender is a process of its own. TRL gets Skerry's token ids and labels in Skerry's order,
runs under each of several settings, and is judged by its fastest. The losses of every step must
agree, which shows that all take the same gradients.
"""

import argparse
import contextlib
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import load_recipe
from skerry.common.tensors import thread_pool
from skerry.learner.client.inputs import RunInputs
from skerry.learner.core.rows import RowOrder
from skerry.learner.tasks.language.task import LanguageTask
from testbed import tiny
from testbed.harness import Cluster

WORKER = Path(__file__).with_name("trainer_worker.py")
SHAPES = {  # Width, the MLP's width, layers, heads, key heads, and words.
    "tiny": (128, 384, 2, 4, 2, 1024),
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "8b": (4096, 14336, 32, 32, 8, 128_256),
}
BATCH = 8
HAS_GPU = torch.cuda.is_available()
TRL_SETTINGS = {
    "one-row": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
    "padded": {"per_device_train_batch_size": BATCH},
    "padding-free": {"per_device_train_batch_size": BATCH, "padding_free": True},
}


def config_of(name):
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    sizes = dict(zip((*keys, "num_key_value_heads", "vocab_size"), SHAPES[name], strict=True))
    return transformers.LlamaConfig(**sizes, tie_word_embeddings=name != "8b")


def write_shape(folder, name):
    config = config_of(name)
    with torch.device("cuda" if HAS_GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    return folder


def chat_rows(count):
    """A byte is a token here, so these have about 700, and unequal lengths as chats do."""
    pick = random.Random(0)

    def text(median):
        return "".join(pick.choices("etaoin shrdlu", k=int(median * pick.lognormvariate(0, 0.6))))

    return [{"prompt": f"{text(200)}?", "completion": f"{text(400)}."} for _ in range(count)]


def gsm8k_rows(path, count):
    rows = map(json.loads, path.read_text().splitlines()[:count])
    return [{"prompt": it["question"], "completion": it["answer"]} for it in rows]


class Contender:
    """Its clock runs only during its turns."""

    def __init__(self, cluster, name, arguments):
        self._out, self._turns = cluster.folder / f"{name}.json", []
        threads = {"OMP_NUM_THREADS": str(thread_pool.usable())}
        command = [sys.executable, WORKER, self._out, *arguments]
        self.process = cluster.spawn(name, command, threads)
        self.process.signal(signal.SIGSTOP)

    def take_turn(self, seconds):
        began = time.monotonic()
        self.process.signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.signal(signal.SIGSTOP)
        self._turns.append((began, time.monotonic()))

    def _clock(self, moment):
        return sum(max(0, min(end, moment) - start) for start, end in self._turns)

    def result(self):
        if self.process.poll():
            return {"error": self.process.log.read_text().strip().splitlines()[-1]}
        result = json.loads(self._out.read_text())
        (start, *_), *rest = result["steps"]  # The first step pays for warming up.
        speed = sum(it[1] for it in rest) / (self._clock(rest[-1][0]) - self._clock(start))
        return result | {"speed": speed, "seconds": self._clock(math.inf)}


def measure(cluster, commands, turn_seconds):
    contenders = {name: Contender(cluster, name, it) for name, it in commands.items()}
    while running := [it for it in contenders.values() if it.process.poll() is None]:
        for contender in running:
            contender.take_turn(turn_seconds)
    return {name: it.result() for name, it in contenders.items()}


def compare(folder, model, rows, method, args):
    folder.mkdir()
    sections = {
        "model": {"name": str(model)},
        "tuning": {"method": method},
        "data": {"path": str(tiny.write_jsonl(folder / "rows.jsonl", rows)), "holdout_rows": 0},
        "train": {"batch_size": BATCH, "schedule": "constant", "warmup": 0},
    }
    runs = {}
    with Cluster(folder) as cluster:
        cluster.write_recipe(**sections)
        recipe = load_recipe(cluster.recipe)
        data = LanguageTask(RunInputs(new_run("baseline", recipe, False))).training_rows()
        order = RowOrder(len(data), recipe.train.seed).indexes(((0, len(data)),))
        encoded = [{"input_ids": data[it].input_ids, "labels": data[it].labels} for it in order]
        job = {"model": str(model), "method": method, "lr": recipe.peak_lr, "batch": BATCH}
        (folder / "job.json").write_text(json.dumps(job | {"rows": encoded}))
        for repeat in range(args.repeats):
            flags = f"--recipe={cluster.recipe}", f"--run-dir={folder / f'alone-{repeat}'}"
            commands = {"Skerry": ("skerry", *flags)} | {
                f"TRL, {name}": ("trl", folder / "job.json", json.dumps(TRL_SETTINGS[name]))
                for name in args.trl
            }
            for name, result in measure(cluster, commands, args.turns).items():
                runs.setdefault(name, []).append(result)
        if args.fleet:
            cluster.start("--set=train.epochs=1000")
            (result,) = measure(
                cluster, {"fleet": ("fleet", f"--join={cluster.join}")}, None
            ).values()
            runs["Skerry in a fleet"] = [result]
    return runs


def report(title, runs):
    print(f"\n{title}\n\n| Trainer | Tokens a second | Whole process, s | Peak memory, GB |")
    print("|---|---|---|---|")
    medians, reference = {}, runs["Skerry"][0]
    if "error" in reference:
        sys.exit(f"Skerry failed: {reference['error']}")
    for name, results in runs.items():
        if errors := [it["error"] for it in results if "error" in it]:
            print(f"| {name} | {errors[0][:100]} | | |")
            continue
        if "fleet" not in name:
            ours, theirs = ([it[2] for it in one["steps"]] for one in (reference, results[0]))
            torch.testing.assert_close(theirs, ours, rtol=0.05 if HAS_GPU else 1e-3, atol=0)
        keys = "speed", "seconds", "memory"
        speed, seconds, memory = medians[name] = [
            statistics.median(it[key] for it in results) for key in keys
        ]
        print(f"| {name} | {speed:,.0f} | {seconds:.1f} | {memory / 1e9:.2f} |")
    ours = medians["Skerry"]
    if rivals := [it for name, it in medians.items() if name.startswith("TRL")]:
        best = max(rivals)
        print(
            f"\nOver TRL's fastest: {ours[0] / best[0]:.2f} times the tokens a second, "
            f"{best[1] / ours[1]:.2f} as a whole process, in {ours[2] / best[2]:.2f} of the memory."
        )
    if fleet := medians.get("Skerry in a fleet"):
        print(f"Syncing costs {1 - fleet[0] / ours[0]:.1%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a Hub id or a folder")
    parser.add_argument("--data", type=Path, help="GSM8K's train.jsonl; default: made-up chats")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[])
    parser.add_argument("--methods", nargs="+", choices=["lora", "full"], default=["lora", "full"])
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=1, help="the median is reported")
    parser.add_argument(
        "--turns",
        type=float,
        metavar="SECONDS",
        help="contenders take turns of this length, and so share a CPU whose speed drifts",
    )
    parser.add_argument("--fleet", action="store_true", help="also measure what syncing costs")
    args = parser.parse_args()
    if not (args.model or args.shapes):
        parser.error("give --model or --shapes")
    rows = gsm8k_rows(args.data, args.rows) if args.data else chat_rows(args.rows)
    device = torch.cuda.get_device_name() if HAS_GPU else f"{thread_pool.usable()} cores"
    for name in filter(None, [args.model, *args.shapes]):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SKERRY_CACHE"] = f"{scratch}/cache"
            model = write_shape(Path(scratch, "model"), name) if name in SHAPES else name
            # No single card holds AdamW's state for 8B parameters.
            for method in (it for it in args.methods if (name, it) != ("8b", "full")):
                runs = compare(Path(scratch, method), model, rows, method, args)
                report(f"{name}, {method}, {len(rows)} rows, on {device}", runs)


if __name__ == "__main__":
    main()
