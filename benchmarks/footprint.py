"""Peak memory that the kernel cannot reclaim (RssAnon), above that of the imports.

Each case runs in a process of its own: reading a corpus, loading a model, exporting it.
"""

import json
import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers
import yaml

from skerry.cli.local import results
from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import load_recipe
from skerry.common.config.run_dir import RunDir
from skerry.learner.artifacts.trained import ExportOptions
from skerry.learner.client.inputs import RunInputs
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.ranks import Ranks
from skerry.learner.tasks.language import loading
from skerry.learner.tasks.language.task import LanguageTask
from testbed import tiny
from testbed.harness import LEARNER, call, torchrun


def anonymous_mb():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(case, recipe, *overrides):
    import peft  # noqa: F401

    task = LanguageTask(
        RunInputs(new_run("fleet", load_recipe(Path(recipe), overrides), False), None, None, False)
    )
    _ = task.data.encoder, transformers.LlamaForCausalLM
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    samples = [anonymous_mb()]

    def sample():
        while True:
            samples.append(anonymous_mb())
            time.sleep(0.005)

    threading.Thread(target=sample, daemon=True).start()
    if case == "corpus":
        rows = task.training_rows()
        for index in range(0, len(rows), len(rows) // 1000):
            rows[index]
        rows.longest_length()
    elif case == "load":
        loading.place(task.recipe, task.data.base, Ranks(), DeviceMemory(torch.device("cpu")))
    else:
        run = Path(recipe).with_name("run")
        results.export_run(
            RunDir(run), run.with_name("out"), ExportOptions(True, max_shard_size="100MB")
        )
    print(f"peak {max(samples) - samples[0]:.0f}\n", end="")


def main(folder):
    def peak(*arguments, launcher=(sys.executable,)):
        printed = call(*launcher, "-m", __spec__.name, arguments[0], recipe, *arguments[1:])
        return max(map(int, re.findall(r"peak (\d+)", printed)))

    os.environ["SKERRY_CACHE"] = str(folder / "cache")
    config = transformers.LlamaConfig(
        vocab_size=259,
        hidden_size=1024,
        intermediate_size=2752,
        num_hidden_layers=20,
        num_attention_heads=8,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    recipe = folder / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(tiny.sections(folder, folder / "model", rows=1)))
    print(json.dumps({"model_in_float32_mb": 4 * model.num_parameters() >> 20}), flush=True)
    for count in (100_000, 1_000_000):
        path = tiny.write_jsonl(folder / "rows.jsonl", tiny.sums(count))
        print(json.dumps({"rows": count, "mb": peak("corpus", f"data.path={path}")}), flush=True)
    for ranks in (1, 4):
        mb = peak("load", "tuning.method=full", "train.shard=fsdp", launcher=torchrun(ranks))
        print(json.dumps({"loading_on_ranks": ranks, "mb_per_rank": mb}), flush=True)
    call(*LEARNER, "--recipe", recipe, "--run-dir", folder / "run")
    print(json.dumps({"merged_export_mb": peak("export")}))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(name))
