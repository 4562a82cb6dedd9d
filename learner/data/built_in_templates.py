"""The chat templates that a recipe can name."""

from typing import Any

from . import alpaca

_BOS = "{{ bos_token }}"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_OF_ANY_MODEL = {
    # It needs no token that a base model has not seen.
    "plain": (
        "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
        "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
    ),
    "chatml": _CHATML,
    "alpaca": alpaca.TEMPLATE,
}
"""These begin with the BOS if the tokenizer adds one to text."""
BUILT_IN = _OF_ANY_MODEL | {
    "chatml_without_bos": _CHATML,
    "llama3": (
        "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{{ m.content | trim }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{{ raise_exception('Gemma has no system turn') if m.role == 'system' }}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
    "phi3": (
        "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    ),
}


def built_in(name: str, tokenizer: Any) -> str:
    adds_bos: bool = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return _BOS + BUILT_IN[name] if adds_bos and name in _OF_ANY_MODEL else BUILT_IN[name]
