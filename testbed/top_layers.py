"""A task for `tiny_fleet`: the top layers of a real model on GSM8K, over cached activations.

Only rows of up to 128 tokens are used, and the head keeps only the tokens that occur in them.
"""

import copy
import functools
import itertools
import json
from dataclasses import dataclass

import peft
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from .tiny_fleet import Task

LAYERS, LENGTH, ROWS, HELD_OUT_ROWS = 2, 128, 1024, 192
DTYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _tokenized(tokenizer, path):
    for row in map(json.loads, path.read_text().splitlines()):
        asked = tokenizer(f"Question: {row['question']}\nAnswer:")["input_ids"]
        answer = [*tokenizer(" " + row["answer"])["input_ids"], tokenizer.eos_token_id]
        if len(asked) + len(answer) <= LENGTH:
            labels = [-100] * (len(asked) - 1) + answer
            yield torch.tensor((asked + answer)[:-1]), torch.tensor(labels)


@torch.no_grad()
def write_cache(name, gsm8k, path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE)
    parts = [
        list(itertools.islice(_tokenized(tokenizer, gsm8k / f"{split}.jsonl"), count))
        for split, count in (("train", ROWS), ("test", HELD_OUT_ROWS))
    ]
    ids, labels = zip(*parts[0], *parts[1], strict=True)
    body, hidden = model.model, {}
    top, norm = body.layers[-LAYERS:], body.norm
    body.layers, body.norm = body.layers[:-LAYERS], nn.Identity()
    for batch in torch.tensor([len(it) for it in ids]).argsort().split(8):
        states = body(pad_sequence([ids[it] for it in batch], True), use_cache=False)[0]
        hidden |= {int(i): it[: len(ids[i])].clone() for i, it in zip(batch, states, strict=True)}
    words = torch.cat(labels).unique()[1:]
    rows = [
        (hidden[index], torch.where(it < 0, it, torch.searchsorted(words, it)))
        for index, it in enumerate(labels)
    ]
    body.layers, body.norm, body.embed_tokens = top, norm, None
    split = len(parts[0])
    torch.save((body, model.lm_head.weight[words].clone(), rows[:split], rows[split:]), path)


@functools.cache
def _cache(path):
    return torch.load(path, weights_only=False)


class Top(nn.Module):
    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = copy.deepcopy(body).requires_grad_(False), head

    def forward(self, rows):
        hidden, labels = zip(*rows, strict=True)
        labels = pad_sequence(labels, True, -100)
        with torch.autocast("cpu", enabled=torch.float32 != DTYPE):
            states = self.body(inputs_embeds=pad_sequence(hidden, True).float(), use_cache=False)[0]
            logits = nn.functional.linear(states[labels >= 0], self.head)
        return nn.functional.cross_entropy(logits.float(), labels[labels >= 0])


@dataclass(frozen=True)
class TopLayers(Task):
    """`start` is the file of `write_cache`."""

    @property
    def first_rate(self):
        return 0.004 if self.method == "lora" else 0.002

    def rows(self):
        return _cache(self.start)[2]

    def model(self, seed):
        torch.manual_seed(seed)
        model = Top(*_cache(self.start)[:2])
        if self.method == "full":
            model.body.layers.requires_grad_()
        else:
            config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=".*_proj")
            peft.inject_adapter_in_model(config, model.body.layers)
        for parameter in (it for it in model.parameters() if it.requires_grad):
            parameter.data = parameter.data.float()
        return model

    def loss(self, model, indexes):
        return model([self.rows()[it] for it in indexes])

    @torch.no_grad()
    def held_out_loss(self, model):
        rows = _cache(self.start)[3]
        parts = [rows[start : start + 8] for start in range(0, len(rows), 8)]
        counts = [sum(int((labels >= 0).sum()) for _, labels in it) for it in parts]
        return sum(model(it).item() * n for it, n in zip(parts, counts, strict=True)) / sum(counts)
