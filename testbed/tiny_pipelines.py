"""Pipelines with the parts and settings of well-known ones, a few thousand times smaller."""

import diffusers as d
import torch
import transformers as t

from testbed import tiny

WIDTH = 16


def _tokenizer():
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.model_max_length = 16
    return tokenizer


def _clip(kind=t.CLIPTextModel):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "projection_dim": WIDTH}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 16}
    return kind(t.CLIPTextConfig(vocab_size=259, bos_token_id=0, eos_token_id=2, **sizes, **layers))


def _t5(kind=t.T5EncoderModel):
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return kind(kind.config_class(vocab_size=259, **sizes))


def vae(**config):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return d.AutoencoderKL(block_out_channels=(16, 16), norm_num_groups=4, **blocks, **config)


def unet(**config):
    defaults = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
        "cross_attention_dim": WIDTH,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    return d.UNet2DConditionModel(**defaults | config)


BETAS = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
}


def sd(prediction_type="v_prediction", **parts):
    scheduler = d.DDIMScheduler(clip_sample=False, prediction_type=prediction_type, **BETAS)
    defaults = {"vae": vae(), "text_encoder": _clip(), "unet": unet(), "scheduler": scheduler}
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return d.StableDiffusionPipeline(tokenizer=_tokenizer(), **defaults | parts, **absent)


def sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    added |= {"projection_class_embeddings_input_dim": 6 * 4 + WIDTH}
    return d.StableDiffusionXLPipeline(
        vae(scaling_factor=0.13025),
        _clip(),
        _clip(t.CLIPTextModelWithProjection),
        _tokenizer(),
        _tokenizer(),
        unet(cross_attention_dim=2 * WIDTH, use_linear_projection=True, **added),
        d.EulerDiscreteScheduler(timestep_spacing="leading", **BETAS),
    )


def flux():
    transformer = d.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    return d.FluxPipeline(
        d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae(scaling_factor=0.3611, shift_factor=0.1159),
        _clip(),
        _tokenizer(),
        _t5(),
        _tokenizer(),
        transformer,
    )


def wan():
    spread = {"latents_mean": [-0.7, 0.1, 0.9, 0.4], "latents_std": [2.8, 1.4, 2.3, 1.2]}
    return d.WanPipeline(
        tokenizer=_tokenizer(),
        text_encoder=_t5(t.UMT5EncoderModel),
        vae=d.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **spread),
        scheduler=d.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=d.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=12,
            in_channels=4,
            out_channels=4,
            text_dim=WIDTH,
            freq_dim=16,
            ffn_dim=32,
            num_layers=2,
            rope_max_seq_len=32,
        ),
    )


def write(make, folder, **options):
    torch.manual_seed(0)
    make(**options).save_pretrained(folder)
    return folder


def write_clips(folder, count):
    """A bright column crosses each clip. They differ in length."""
    import av
    import numpy as np

    folder.mkdir()
    for index in range(count):
        with av.open(str(folder / f"{index}.MP4"), "w", "mp4") as clip:
            stream = clip.add_stream("mpeg4", 8, width=32, height=32)
            for at in range(5 + 4 * (index % 2) + 1):
                pixels = np.zeros((32, 32, 3), np.uint8)
                pixels[:, 3 * at : 3 * at + 4, index % 3] = 255
                clip.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            clip.mux(stream.encode())
        (folder / f"{index}.txt").write_text(f"bar {index % 3}")
    return folder
