"""Short names for well-known models, with the sizes that their makers give."""

import re

from skerry.common.errors import SkerryError

ALIASES = {
    "smollm2-135m": ("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
    "smollm2-360m": ("HuggingFaceTB/SmolLM2-360M-Instruct", 362e6),
    "qwen3-0.6b": ("Qwen/Qwen3-0.6B", 0.6e9),
    "gemma3-1b": ("google/gemma-3-1b-it", 1.0e9),
    "llama3.2-1b": ("meta-llama/Llama-3.2-1B-Instruct", 1.2e9),
    "phi4-mini": ("microsoft/Phi-4-mini-instruct", 3.8e9),
    "mistral-7b": ("mistralai/Mistral-7B-Instruct-v0.3", 7.2e9),
    "llama3.1-8b": ("meta-llama/Llama-3.1-8B-Instruct", 8.0e9),
    "qwen3-8b": ("Qwen/Qwen3-8B", 8.2e9),
    "gpt-oss-20b": ("openai/gpt-oss-20b", 21e9),
    "qwen3-32b": ("Qwen/Qwen3-32B", 32.8e9),
    "llama3.3-70b": ("meta-llama/Llama-3.3-70B-Instruct", 70.6e9),
    # Of a diffusion pipeline, the size is the denoiser's.
    "sd1.5": ("stable-diffusion-v1-5/stable-diffusion-v1-5", 0.86e9),
    "wan2.1-1.3b": ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", 1.3e9),
    "sdxl": ("stabilityai/stable-diffusion-xl-base-1.0", 2.6e9),
    "flux1-dev": ("black-forest-labs/FLUX.1-dev", 12e9),
}
_UNITS = {"B": 1e9, "M": 1e6, "K": 1e3, "": 1}


def parse_size(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?(?:E\d)?) ?([BMK]?)", text.strip().upper())):
        raise SkerryError(f"--max-size must be a number of parameters such as 500M, not {text!r}.")
    return float(match[1]) * _UNITS[match[2]]


def show_size(parameters: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if parameters >= size), "")
    return f"{parameters / _UNITS[unit]:.3g}{unit}"


def table() -> str:
    rows = (f"{alias:<14}{show_size(size):>6}  {name}" for alias, (name, size) in ALIASES.items())
    return "\n".join([*rows, "Any Hub id or model folder works too."])
