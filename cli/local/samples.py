"""A small recipe and made-up rows, on which any model can take a few steps."""

import json
import random
from pathlib import Path
from typing import Any

from skerry.common.config.recipe import Recipe

_HELD_OUT = 8
_VOCABULARY = 512
_COLOURS = "red", "green", "blue", "yellow"


def write_shapes(folder: Path, count: int, side: int, seed: int = 0) -> Path:
    """Pictures of one coloured shape on black, with their captions in `metadata.jsonl`."""
    from PIL import Image, ImageDraw

    folder.mkdir(parents=True, exist_ok=True)
    pick, rows = random.Random(seed), []
    for index in range(count):
        colour, shape = pick.choice(_COLOURS), pick.choice(["circle", "square"])
        size = pick.randint(side // 2, 3 * side // 4)
        left, top = (pick.randint(0, side - size) for _ in "xy")
        pen = ImageDraw.Draw(picture := Image.new("RGB", (side, side)))
        draw = pen.ellipse if shape == "circle" else pen.rectangle
        draw((left, top, left + size - 1, top + size - 1), colour)
        picture.save(folder / f"{index}.png")
        rows.append({"file_name": f"{index}.png", "text": f"{colour} {shape}"})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def _write_sums(path: Path, count: int) -> Path:
    pairs = ((7 * row % 89, 11 * row % 97) for row in range(count))
    sums = ({"prompt": f"Add {a} and {b}.", "completion": f"That makes {a + b}."} for a, b in pairs)
    path.write_text("".join(json.dumps(row) + "\n" for row in sums))
    return path


def write_tiny_llama(folder: Path, texts: list[str], **sizes: int) -> Any:
    """A tokenizer that is learnt from `texts`, and a config, which is returned. No weights."""
    import tokenizers
    import transformers

    end = "<|endoftext|>"
    learned = tokenizers.ByteLevelBPETokenizer()
    learned.train_from_iterator(texts, _VOCABULARY, special_tokens=[end], show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(learned.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end).save_pretrained(
        folder
    )
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        max_position_embeddings=128,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
        **sizes,
    )
    config.save_pretrained(folder)
    return config


def write_tiny_recipe(folder: Path) -> Path:
    """LoRA on sums, for a random Llama whose heads share keys and are as wide as real ones."""
    import torch
    import transformers

    rows = _write_sums(folder / "sums.jsonl", 640)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = write_tiny_llama(folder / "model", rows.read_text().splitlines(), **sizes)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    recipe = {"model": {"name": "model"}, "data": {"path": rows.name}, "train": {"lr": 3e-3}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def _is_pipeline(model: str) -> bool:
    import huggingface_hub

    if Path(model).is_dir():
        return (Path(model) / "model_index.json").exists()
    try:
        return bool(huggingface_hub.hf_hub_download(model, "model_index.json"))
    except Exception:  # Loading it as a language model will name the cause, if there is one.
        return False


def recipe(model: str, folder: Path, batch_size: int, rows: int) -> Recipe:
    is_pipeline, count = _is_pipeline(model), rows + _HELD_OUT
    if is_pipeline:
        data = {"path": str(write_shapes(folder / "shapes", count, 64)), "resolution": 256}
    else:
        data = {"path": str(_write_sums(folder / "rows.jsonl", count)), "max_length": 256}
    return Recipe.model_validate(
        {
            "task": "diffusion" if is_pipeline else "causal_lm",
            "model": {"name": model},
            "tuning": {"rank": 8},
            "data": data | {"holdout_rows": _HELD_OUT},
            "train": {"batch_size": batch_size},
        }
    )
