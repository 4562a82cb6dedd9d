"""Tiny models for chats with pictures, with their families' own processors and templates."""

import random

import torch
import transformers as hf
from PIL import Image

from testbed import tiny

COLOURS = "red", "green", "blue"
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
TEXT = tiny.SMALL | {"vocab_size": 288}


def _tokenizer(template, eos, *specials, **roles):
    text = tiny.stock_template(template).read_text()
    tokenizer = tiny.tokenizer((*specials, *roles.values()), text, roles.pop("bos", None), eos)
    tokenizer._set_model_specific_special_tokens(roles)
    return tokenizer


def qwen():
    markers = "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
    tokenizer = _tokenizer("qwen2_5_vl", "<|im_end|>", *markers)
    _, start, end, image, video = tokenizer.convert_tokens_to_ids(markers)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10000.0}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    tower |= {
        "out_hidden_size": 32,
        "patch_size": 4,
        "window_size": 16,
        "fullatt_block_indexes": [0],
    }
    config = hf.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=tower,
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    size = {"shortest_edge": 64, "longest_edge": 32 * 32}
    pictures = hf.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    videos = [hf.Qwen2VLVideoProcessor()] if hf.utils.is_torchvision_available() else []
    processor = hf.Qwen2_5_VLProcessor(pictures, tokenizer, *videos)
    return hf.Qwen2_5_VLForConditionalGeneration(config), processor


def gemma():
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    roles |= {"image_token": "<image_soft_token>", "bos": "<bos>"}
    tokenizer = _tokenizer("gemma3", "<end_of_turn>", "<start_of_turn>", **roles)
    config = hf.Gemma3Config(
        text_config=TEXT | {"head_dim": 16},
        vision_config=TOWER,
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    pictures = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    return model, hf.Gemma3Processor(pictures, tokenizer, image_seq_length=4)


def smolvlm():
    """With the processor of Idefics 3, as SmolVLM-256M has it."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    markers = "<image>", "<fake_token_around_image>", "<global-img>", "<|im_start|>", *tiles
    tokenizer = _tokenizer("smolvlm", "<end_of_utterance>", *markers)
    config = hf.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=TOWER,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    processor = hf.Idefics3Processor(hf.Idefics3ImageProcessorPil(**sizes), tokenizer, 4)
    return hf.SmolVLMForConditionalGeneration(config), processor


FAMILIES = {"qwen": qwen, "gemma": gemma, "smolvlm": smolvlm}


def without_videos(patch):
    """A video processor needs torchvision, of which PyPI has no build for a torch without CUDA."""
    if not hf.utils.is_torchvision_available():
        names = classmethod(lambda _: ["image_processor", "tokenizer"])
        patch.setattr(hf.Qwen2_5_VLProcessor, "get_attributes", names)
        stock = hf.ProcessorMixin.__init__
        patch.setattr(
            hf.ProcessorMixin,
            "__init__",
            lambda self, *parts, **named: stock(self, *parts[:2], **named),
        )


def write_model(folder, family):
    torch.manual_seed(0)
    model, processor = FAMILIES[family]()
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(folder)
    return folder


def write_colours(folder, count, seed=0):
    """Rows as LLaMA-Factory has them, whose one question only the picture answers."""
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    pick, rows = random.Random(seed), []
    for number in range(count):
        colour, name = pick.choice(COLOURS), f"pictures/{seed}-{number}.png"
        shade = tuple(pick.randrange(60) + 190 * (own == colour) for own in COLOURS)
        Image.new("RGB", (pick.choice([16, 32]), pick.choice([16, 32])), shade).save(folder / name)
        turns = [("user", "<image>Colour?"), ("assistant", colour)]
        messages = [{"role": role, "content": content} for role, content in turns]
        rows.append({"messages": messages, "images": [name]})
    return rows
