"""A tiny chat model and rows of sums for it, made on the spot."""

import importlib.util
import itertools
import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}


def tokenizer(specials=("<|im_start|>", "<|im_end|>"), template=CHATML, bos=None, eos="<|im_end|>"):
    """One token for each byte. With `bos`, encoding adds it, as Llama's tokenizers do."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([token for token in dict.fromkeys((*specials, bos, eos)) if token])
    if bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token=eos, pad_token=eos, chat_template=template
    )


def write_model(folder, tied=True):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=259,
        hidden_size=36,
        intermediate_size=75,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
        tie_word_embeddings=tied,
        initializer_range=0.1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sums(count, seed=0):
    pick = random.Random(seed)
    pairs = ((pick.randrange(50), pick.randrange(50)) for _ in range(count))
    return [
        {"prompt": f"{a} + {b}?", "completion": f"It is {a + b}." + " Yes." * (a % 4)}
        for a, b in pairs
    ]


def sections(folder, model, rows=64, **others):
    """A recipe's sections, with fresh data in `folder`."""
    data = {
        "path": str(write_jsonl(folder / "train.jsonl", sums(rows))),
        "eval_path": str(write_jsonl(folder / "test.jsonl", sums(32, seed=1))),
    }
    return {"model": {"name": str(model)}, "data": data, "train": {"lr": 3e-3}} | others


def stock_template(name):
    """trl ships the templates of well-known models."""
    return Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"


def targets(tokenizer, example):
    """The text of each run of target tokens."""
    runs = itertools.groupby(example.labels, lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_target, run in runs if is_target]
