"""Whatever reads the base model reads the export: here, transformers 4."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
import yaml

from testbed import tiny
from tests.support import ROOT
from .test_going_on import exported

OLD_READER = ROOT / ".venv/transformers-4"
TEXT = "<|user|>Is <new> 3 + 4?<|end|> Café"
WRITE_BASES = """
import sys, torch, transformers
from testbed import tiny
for kind, own in {
    "Llama": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "Qwen2": {},
    "Gemma3": {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
}.items():
    network = getattr(transformers, f"{kind}ForCausalLM")
    config = network.config_class(**tiny.SMALL | own | {"vocab_size": 258, "rope_theta": 5e5})
    network(config).to(torch.bfloat16).save_pretrained(f"{sys.argv[1]}/{kind}")
    tiny.tokenizer().save_pretrained(f"{sys.argv[1]}/{kind}")
"""
READ = """
import json, sys, torch, transformers
found = {}
for folder in sys.argv[2:]:
    ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": sys.argv[1]}], return_dict=True, return_tensors="pt"
    )["input_ids"]
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    found[folder] = [transformers.__version__, ids.tolist(), logits[0, -1].tolist()]
print(json.dumps(found))
"""


def in_transformers_4(code, *arguments):
    env = os.environ | {"PYTHONPATH": f"{OLD_READER}:{ROOT}"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout


def recipe_for(model, folder):
    sections = tiny.sections(folder, model, rows=8)
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(sections))
    return path


@pytest.mark.process
@pytest.mark.skipif(not OLD_READER.exists(), reason="needs transformers 4: run `make test`")
def test_transformers_4_gets_the_same_ids_and_logits(tmp_path):
    in_transformers_4(WRITE_BASES, tmp_path)
    (template := tmp_path / "other.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    changes = {
        "Llama": ["tuning.method=full"],
        "Qwen2": ["model.config={rope_theta: 900}", "model.add_tokens=<new>"],
        "Gemma3": [f"data.chat_template={template}", "tuning.modules_to_save=[lm_head]"],
    }
    exports = [
        exported(recipe_for(tmp_path / kind, tmp_path), f"{kind}-out", *flags, merge=True)
        for kind, flags in changes.items()
    ]
    found = json.loads(in_transformers_4(READ, TEXT, *exports))
    for folder in exports:
        version, ids, logits = found[str(folder)]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert version.startswith("4.57")
        assert ids == [
            tokenizer.apply_chat_template([{"role": "user", "content": TEXT}])["input_ids"]
        ]
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(ids))
        torch.testing.assert_close(torch.tensor(logits), expected.logits[0, -1], atol=1e-4, rtol=0)


def test_files_that_training_did_not_change_are_the_bases(tmp_path):
    base = tiny.write_model(tmp_path / "base")
    (base / "tokenizer.model").write_bytes(b"pieces")
    (base / "trainer_state.json").write_text("{}")
    config = json.loads((base / "config.json").read_text()) | {"rope_theta": 5e5}
    del config["rope_parameters"], config["dtype"]
    (base / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    (out := tmp_path / "out").mkdir()
    for name in ("skerry.json", "added_tokens.json"):  # Of an earlier export.
        (out / name).write_text("{}")
    exported(recipe_for(base, tmp_path), "out", merge=True)
    assert json.loads((out / "config.json").read_text()) == config | {"torch_dtype": "float32"}
    for name in ("tokenizer.model", "tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert not {"trainer_state.json", "added_tokens.json"} & {it.name for it in out.iterdir()}
