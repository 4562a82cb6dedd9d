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


CARD_SIZES = SMALL | {"vocab_size": 264, "hidden_size": 128, "intermediate_size": 128}
"""Heads of 64 that share their keys, as real models have. A GPU picks its kernels by these."""


def write_card_model(folder):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**CARD_SIZES | {"initializer_range": 0.05})
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sums(count, seed=0):
    pick = random.Random(seed)
    terms = ((pick.randrange(50), pick.randrange(50)) for _ in range(count))
    return [
        {"prompt": f"{a} + {b}?", "completion": f"It is {a + b}." + " Yes." * (a % 4)}
        for a, b in terms
    ]


def pairs(count, seed=0):
    return [
        {"prompt": it["prompt"], "chosen": it["completion"], "rejected": "No idea" + "!" * (at % 5)}
        for at, it in enumerate(sums(count, seed))
    ]


def write_vision_model(folder):
    parts = (
        "{% for it in m.content %}{{ '<image>' if it.type == 'image' else it.text }}{% endfor %}"
    )
    text, small = tokenizer(("<|im_start|>", "<|im_end|>", "<image>")), {"image_size": 16}
    small |= {"patch_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**small, num_attention_heads=2),
        text_config=transformers.LlamaConfig(**SMALL),
        image_token_index=text.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        text,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHATML.replace("{{ m.content }}", parts),
    ).save_pretrained(folder)
    return folder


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
