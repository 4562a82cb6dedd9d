"""The wording of Stanford's Alpaca (Taori et al., 2023), for `data.chat_template: alpaca`."""

from typing import Any

_TASK = "Below is an instruction that describes a task"
_WITH_INPUT = ", paired with an input that provides further context"
_REQUEST = ". Write a response that appropriately completes the request."

TEMPLATE = (
    f"{{{{ messages[0].content if messages[0].role == 'system' else '{_TASK}{_REQUEST}' }}}}"
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'assistant' %}{{ '\\n\\n### Response:\\n' + m.content + eos_token }}"
    "{% else %}{{ '\\n\\n### Instruction:\\n' + m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\n### Response:\\n' }}{% endif %}"
)
"""For chats, and for the export. A chat has no place for an input."""


def row(instruction: str, output: str, given: str) -> dict[str, Any]:
    """The prompt is tokenized by itself, as it is when the model is asked."""
    opening = f"{_TASK}{_WITH_INPUT if given else ''}{_REQUEST}\n\n### Instruction:\n{instruction}"
    prompt = f"{opening}\n\n### Input:\n{given}" if given else opening
    prompt += "\n\n### Response:\n"
    return {"prompt": prompt, "completion": output, "is_joined": True, "is_tokenized_apart": True}
