"""Records what Skerry stores, as test data: `python -m tests.released.record FOLDER`.

Run it once for each release that has a new format. Paths and secrets become placeholders.
"""

import dataclasses
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from skerry.common.config import recipe
from skerry.common.config.run_dir import RunDir
from skerry.syncer import offline
from skerry.syncer.core.records import Merged
from skerry.syncer.mirror.writer import Mirror
from testbed import tiny
from testbed.harness import LEARNER, SKERRY, Cluster, call, wait_for
from tests.released import surface
from tests.released.pinned import ROOT, SECRETS, TEXT_FILES, tensor_digest

SYNC = {"sync": {"interval_steps": 4, "fragments": 2}, "snapshots": {"every_rounds": 6, "keep": 2}}
KUBECTL = """#!/bin/sh
case "$*" in
config*) echo '{"contexts": [{"name": "lab", "context": {"namespace": "team"}}]}' ;;
*" get "*) echo '{"metadata": {"name": "a", "uid": "a"}, "status": {"ready": 1, "active": 1}}' ;;
esac
"""
SCRIPT = """import sys
import time

import torch
import transformers

from skerry.learner import connect

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(10)[None]
with connect(model) as fleet:
    while not fleet.finished:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad(), time.sleep(0.1)
        fleet.step(tokens=10)
"""


def sections(root, method):
    data = {"path": f"{root}/train.jsonl", "eval_path": f"{root}/test.jsonl"}
    train = {"lr": 1e-2, "batch_size": 2}
    tuning = {"method": method, "rank": 2}
    return {"model": {"name": f"{root}/model"}, "tuning": tuning, "data": data, "train": train}


def preference_sections(root):
    """With the keys that format 2 added."""
    mix = [{"path": f"{root}/pairs.jsonl", "weight": 3}, {"path": f"{root}/more-pairs.jsonl"}]
    model = {"name": f"{root}/model", "add_tokens": ["<tool>"]}
    return sections(root, "lora") | {"task": "dpo", "model": model, "data": {"mix": mix}}


def script_sections(root):
    script = {"script": f"{root}/script.py", "script_args": ["{model}"]}
    return script | {
        "task": "custom",
        "model": {"name": f"{root}/model"},
        "train": {"max_tokens": 3000},
    }


def write_inputs(root):
    torch.manual_seed(0)
    sizes = tiny.SMALL | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(root / "model")
    tiny.tokenizer().save_pretrained(root / "model")
    tiny.sections(root, root / "model", rows=400)
    tiny.write_jsonl(root / "pairs.jsonl", tiny.pairs(200))
    tiny.write_jsonl(root / "more-pairs.jsonl", tiny.pairs(100, seed=1))
    (root / "script.py").write_text(SCRIPT)


def kill_in_mid_run(cluster, learners):
    def has_rounds_past_its_snapshot():
        found = offline.read(cluster.directory, tensors=False)
        rounds = [it for it in found.frames if isinstance(it.entry.record, Merged)] if found else []
        return len(rounds) >= 2 and found.snapshot_step > 0

    wait_for(has_rounds_past_its_snapshot)
    for process in (cluster.syncer, *learners):
        process.kill()
    assert has_rounds_past_its_snapshot() and cluster.status()["progress"] < 1


def record_run(root, name):
    (folder := root / name).mkdir()
    with Cluster(folder) as cluster:
        if name == "baseline":
            cluster.write_recipe(**sections(root, "lora"))
            call(*LEARNER, "--recipe", cluster.recipe, "--run-dir", cluster.directory.path)
        elif name == "custom":
            cluster.start("--wait-for=2", **SYNC, train={"max_tokens": 3000})
            kill_in_mid_run(cluster, [cluster.toy(it, "--step-seconds=0.1") for it in "ab"])
        else:
            others = {"dpo": preference_sections(root), "script": script_sections(root)}
            cluster.start("--wait-for=2", **SYNC, **others.get(name, sections(root, name)))
            flags = "--slowdown=10", "--trust-remote-code"
            kill_in_mid_run(cluster, [cluster.learner(it, *flags) for it in "ab"])
        export = root / ("export" if name == "lora" else f"{name}/export")
        call(*SKERRY, "export", cluster.directory.path, "--out", export)
        expected = {
            "status": cluster.status(),
            "terms": cluster.directory.read().terms,
            "export": tensor_digest(export),
        }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1))
    shutil.rmtree(folder / "export", ignore_errors=True)
    for path in (*folder.glob("*.log"), cluster.directory.path / "lock"):
        path.unlink()


def record_launch(root, scratch):
    (kubectl := Path(scratch, "kubectl")).write_text(KUBECTL)
    kubectl.chmod(0o755)
    env = {"PATH": f"{scratch}:{os.environ['PATH']}"}
    flags = "--on=kubernetes", "--image=skerry:1", "--gpu=1xl4", "--name=launched"
    command = *SKERRY, "launch", root / "lora/recipe.yaml", *flags, f"--output=file://{root}/out"
    call(*command, env=env | {"SKERRY_STATE": str(root / "state")})
    (manifests,) = root.glob("state/runs/*/kubernetes.yaml")
    manifests.unlink()  # Nothing reads it again, and it has the secrets in other spellings.


def redact(root):
    replacements = {str(root): ROOT}
    for path in (*root.glob("*/run/credentials.json"), *root.glob("state/runs/*/admin.json")):
        secret = json.loads(path.read_text())
        if path.name == "admin.json":
            secret = {"chain": secret["certificate"], "admin_token": secret["token"]}
        replacements |= {
            json.dumps(secret[it])[1:-1]: SECRETS[it] for it in SECRETS.keys() & secret
        }
    for path in (it for pattern in TEXT_FILES for it in root.rglob(pattern)):
        text = path.read_text()
        for old, new in replacements.items():
            text = text.replace(old, new)
        path.write_text(text)


def record_mirror(root, run):
    """Of the redacted `lora` run, since a piece cannot be changed later. `run` has real paths."""
    mirrored = run.recipe.model_copy(update={"mirror": recipe.Mirror(url=f"{root}/mirror")})
    Mirror(dataclasses.replace(run, recipe=mirrored), RunDir(root / "lora/run")).upload()
    for point in root.glob("mirror/heads/*/points/*.json"):
        point.write_text(point.read_text().replace(str(root), ROOT))


def main(out):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"SKERRY_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1"}
        write_inputs(root := Path(scratch, "root"))
        for name in ("lora", "full", "custom", "baseline", "dpo", "script"):
            record_run(root, name)
        (root / "export-score.json").write_text(call(*SKERRY, "eval", root / "export", "--json"))
        record_launch(root, scratch)
        run = RunDir(root / "lora/run").read()
        redact(root)
        record_mirror(root, run)
        (root / "surface.txt").write_text("\n".join(surface.lines()) + "\n")
        shutil.copytree(root, out)


if __name__ == "__main__":
    main(sys.argv[1])
