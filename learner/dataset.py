"""Rows as token ids, with the loss on the answers only."""

from dataclasses import dataclass
from typing import Any

from ..common.errors import SkerryError
from ..common.recipe import Data
from .sources import Source

IGNORED = -100


@dataclass(frozen=True)
class Example:
    input_ids: list[int]
    labels: list[int]
    """Unshifted, and IGNORED where there is no loss."""

    @property
    def tokens(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        return len(self.labels) - 1 - self.labels[1:].count(IGNORED)


class Dataset:
    def __init__(self, source: Source, data: Data, tokenizer: Any, max_length: int) -> None:
        self._source, self._tokenizer, self._max_length = source, tokenizer, max_length
        self._columns = {name: given or name for name, given in data.columns}
        for index in range(len(source)):
            self._content(index)
        if not any(self[index] for index in range(len(source))):
            raise SkerryError(f"No row has a target within data.max_length ({max_length}) tokens.")

    def __len__(self) -> int:
        return len(self._source)

    def _content(self, index: int) -> str | list[dict[str, str]]:
        row, names = self._source[index], self._columns
        row = row if isinstance(row, dict) else {}
        if isinstance(turns := row.get(names["messages"]), list):
            return turns
        prompt, completion = row.get(names["prompt"]), row.get(names["completion"])
        if isinstance(prompt, str) and isinstance(completion, str):
            return [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": completion},
            ]
        if isinstance(text := row.get(names["text"]), str):
            return text
        raise SkerryError(
            f"{self._source.where(index)}: expected messages, prompt and completion, or text, and "
            f"found {', '.join(row) or 'no columns'}. Name other columns in data.columns."
        )

    def __getitem__(self, index: int) -> Example | None:
        """None if no target is left within the length limit."""
        content, tokenizer = self._content(index), self._tokenizer
        if isinstance(content, str):
            ids = labels = [*tokenizer(content)["input_ids"], tokenizer.eos_token_id]
        else:

            def render(turns: Any, prompt: bool = False) -> str:
                text = tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=prompt
                )
                return str(text)

            spans = [
                (len(render(content[:i], prompt=True)), len(render(content[: i + 1]).rstrip()))
                for i, turn in enumerate(content)
                if turn["role"] == "assistant"
            ]
            encoded = tokenizer(
                render(content), add_special_tokens=False, return_offsets_mapping=True
            )
            ids = encoded["input_ids"]
            labels = [
                token if any(start < high and low < stop for start, stop in spans) else IGNORED
                for token, (low, high) in zip(ids, encoded["offset_mapping"], strict=True)
            ]
        example = Example(ids[: self._max_length], labels[: self._max_length])
        return example if example.targets else None
