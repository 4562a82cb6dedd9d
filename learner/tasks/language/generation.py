"""Has a language model answer, in the form in which it was trained."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from skerry.common.config.readers import BadRow
from skerry.common.errors import SkerryError
from skerry.learner.data import pictures
from skerry.learner.data.chat_template import Template
from skerry.learner.data.tokenized import Example
from skerry.learner.data.turns import Turn
from skerry.learner.device.precision import autocast
from . import collate


@dataclass(frozen=True)
class Speaker:
    model: Any
    tokenizer: Any
    template: Template | None
    """None for a model that only continues text."""
    stops: tuple[str, ...]
    device: torch.device
    dtype: torch.dtype
    processor: Callable[[], Any]
    """Loads the model's processor, if a prompt has pictures."""

    def answer(self, turns: list[Turn], most_tokens: int, temperature: float = 0.0) -> str:
        """Generates the next turn. At a temperature of 0 it takes the likeliest token each time."""
        (new,) = self.complete([self._prompt(turns)], most_tokens, temperature)
        return str(self.tokenizer.decode([token for token in new if token not in self.stop_ids]))

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        tokenizer, stock = self.tokenizer, self.model.generation_config.eos_token_id
        stops = {*tokenizer.convert_tokens_to_ids(list(self.stops)), tokenizer.eos_token_id}
        return sorted({*stops, *(stock if isinstance(stock, list) else [stock])} - {None})

    def complete(
        self, examples: Sequence[Example], most_tokens: int, temperature: float = 0.0
    ) -> list[list[int]]:
        """The tokens that follow each prompt, up to and with the one that stops them.

        A prompt with pictures must come alone.
        """
        prompts = [example.input_ids for example in examples]
        longest, padding = max(map(len, prompts)), min(self.stop_ids, default=0)
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if limit and longest >= limit:
            raise SkerryError(f"The prompt has {longest:,} tokens, and the model takes {limit:,}.")
        ids = [[padding] * (longest - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        seen = collate.pictures(examples, self.device) if examples[0].seen else {}
        with torch.no_grad(), autocast(self.device, self.dtype):
            found = self.model.generate(
                input_ids=torch.tensor(ids, device=self.device),
                **seen | {"attention_mask": torch.tensor(mask, device=self.device)},
                max_new_tokens=min(most_tokens, limit - longest) if limit else most_tokens,
                eos_token_id=self.stop_ids or None,
                pad_token_id=padding,
                do_sample=temperature > 0,
                use_cache=True,
                **({"temperature": temperature} if temperature else {}),
            )
        new = found[:, 1 if self.model.config.is_encoder_decoder else longest :].tolist()
        return [self._until_stop(tokens) for tokens in new]

    def _until_stop(self, tokens: list[int]) -> list[int]:
        stops = (place for place, token in enumerate(tokens) if token in self.stop_ids)
        return tokens[: next(stops, len(tokens)) + 1]

    def _prompt(self, turns: list[Turn]) -> Example:
        locations = [location for turn in turns for location in turn.get("pictures", ())]
        processor = self.processor() if locations else None
        template = self.template
        if processor and template is None:
            template = Template(self.tokenizer, processor.chat_template, set())
        if template is None:
            ids = self.tokenizer("".join(turn["content"] for turn in turns))["input_ids"]
            return Example(list(ids) or [self.tokenizer.eos_token_id or 0], [])
        try:
            text = template.render(*template.adapt(turns, None), prompt=True)
            ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
            if not locations:
                return Example(ids, [])
            ids, _, seen = pictures.process(processor, text, locations, ids, ids)
        except pictures.BadPicture as error:
            raise SkerryError(f"The prompt has {error}: {error.detail}.") from None
        except BadRow as error:
            raise SkerryError(str(error)) from None
        return Example(ids, [], seen=seen)
