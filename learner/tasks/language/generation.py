"""Has a language model answer, in the form in which it was trained."""

from dataclasses import dataclass
from typing import Any

import torch

from skerry.common.errors import SkerryError
from skerry.learner.data.chat_template import Template
from skerry.learner.data.readers import BadRow
from skerry.learner.data.turns import Turn
from skerry.learner.device.precision import autocast


@dataclass(frozen=True)
class Speaker:
    model: Any
    tokenizer: Any
    template: Template | None
    """None for a model that only continues text."""
    stops: tuple[str, ...]
    device: torch.device
    dtype: torch.dtype

    def answer(self, turns: list[Turn], most_tokens: int, temperature: float = 0.0) -> str:
        """Generates the next turn. At a temperature of 0 it takes the likeliest token each time."""
        tokenizer, ids = self.tokenizer, self._prompt(turns)
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if limit and len(ids) >= limit:
            raise SkerryError(f"The prompt has {len(ids):,} tokens, and the model takes {limit:,}.")
        stock = self.model.generation_config.eos_token_id
        stops = {*tokenizer.convert_tokens_to_ids(list(self.stops)), tokenizer.eos_token_id}
        stops = {*stops, *(stock if isinstance(stock, list) else [stock])} - {None}
        given = torch.tensor([ids], device=self.device)
        with torch.no_grad(), autocast(self.device, self.dtype):
            found = self.model.generate(
                input_ids=given,
                attention_mask=torch.ones_like(given),
                max_new_tokens=min(most_tokens, limit - len(ids)) if limit else most_tokens,
                eos_token_id=sorted(stops) or None,
                pad_token_id=min(stops, default=0),
                do_sample=temperature > 0,
                use_cache=True,
                **({"temperature": temperature} if temperature else {}),
            )
        new = found[0, 1 if self.model.config.is_encoder_decoder else len(ids) :].tolist()
        return str(tokenizer.decode([token for token in new if token not in stops]))

    def _prompt(self, turns: list[Turn]) -> list[int]:
        if self.template is None:
            ids = self.tokenizer("".join(turn["content"] for turn in turns))["input_ids"]
            return list(ids) or [self.tokenizer.eos_token_id or 0]
        try:
            text = self.template.render(*self.template.adapt(turns, None), prompt=True)
        except BadRow as error:
            raise SkerryError(str(error)) from None
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])
