"""Gives a chat template's markers real tokens, and makes an export stop at its end of turn.

A model knows the markers of its own template if it also stops at that template's end of turn. Any
other marker is new to it, even if its tokenizer has the token, and its rows must train.
"""

import contextlib
import json
import re
from typing import Any, NamedTuple

import torch
import transformers

from skerry.common.config.run import Vocabulary
from skerry.common.errors import SkerryError
from skerry.learner.artifacts.base import Base
from skerry.learner.data.chat_template import Template
from skerry.learner.data.loss_mask import AnswerFinder
from . import adapter

_MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+_of_\w+>|\[/?(?:INST|[A-Z]+_[A-Z_]+)\]")


def embedding_rows(base: Base) -> int:
    """The rows of the base model's embedding, before any token is added."""
    return int(base.config().get_text_config().vocab_size)


def stock_generation(base: Base) -> Any:
    if base.has_file("generation_config.json"):
        return base.load(transformers.GenerationConfig)
    return transformers.GenerationConfig.from_model_config(base.config())


def stop_ids_of(generation: Any) -> list[int]:
    ids = generation.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


class Frame(NamedTuple):
    markers: tuple[str, ...]
    """The tokens with which a template frames the turns."""
    stops: tuple[str, ...]
    """The tokens that end an answer."""


def frame(tokenizer: Any, template: str | None, is_chat: bool) -> Frame:
    """Plain text has no markers, and stops at the EOS."""
    found = _frame_of_template(tokenizer, template) if is_chat else Frame((), ())
    return (
        found
        if found.stops or not tokenizer.eos_token
        else Frame(found.markers, (tokenizer.eos_token,))
    )


def _frame_of_template(tokenizer: Any, template: str | None) -> Frame:
    finder = AnswerFinder(Template(tokenizer, template, set()), tokenizer.eos_token)
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    markers = _MARKER.findall(finder.sample) + [
        token for token in special if token in finder.sample
    ]
    stops = tuple(filter(None, finder.stops))
    return Frame(tuple(dict.fromkeys([*markers, *stops])), stops)


def choose(base: Base, template: str | None, is_chat: bool, words: tuple[str, ...]) -> Vocabulary:
    """`template` is None for the model's own."""
    tokenizer, rows = base.stock_tokenizer(), embedding_rows(base)
    if tokenizer.vocab_size > rows + len(tokenizer.added_tokens_decoder):
        raise SkerryError(
            f"The tokenizer of {base.name} has {len(tokenizer):,} tokens, and its embedding only "
            f"{rows:,} rows. It is another model's tokenizer."
        )
    ids, known = tokenizer.get_vocab(), {tokenizer.bos_token, tokenizer.eos_token}
    markers, stops = frame(
        base.tokenizer() if base.special_tokens else tokenizer, template, is_chat
    )
    markers = (*(token for token in base.special_tokens.values() if token not in ids), *markers)
    if tokenizer.chat_template and markers:
        with contextlib.suppress(SkerryError):  # Its own template may be why another is chosen.
            own, own_stops = _frame_of_template(tokenizer, None)
            stock = {tokenizer.eos_token_id, *stop_ids_of(stock_generation(base))}
            if not own_stops or ids.get(own_stops[0], -1) in stock:
                known.update(own)
    new = [
        token
        for token in dict.fromkeys(markers + stops)
        if token not in known or ids.get(token, 0) >= rows
    ]
    own_words = (word for word in dict.fromkeys(words) if word not in new)
    return Vocabulary(tuple(new), tuple(own_words), stops)


def trained_ids(base: Base) -> list[int]:
    tokens = [*base.vocabulary.markers, *base.vocabulary.words]
    return sorted(base.tokenizer().convert_tokens_to_ids(tokens)) if tokens else []


def needed_rows(base: Base) -> int:
    """The rows of the run's embedding. An earlier adapter may have padded or shrunk it."""
    return max(
        adapter.embedding_rows(base) or embedding_rows(base), 1 + max(trained_ids(base), default=0)
    )


@torch.no_grad()
def grow(model: Any, base: Base) -> None:
    """Gives each new token the mean rows of the tokens that spelt it, and a stop those of EOS."""
    ids, rows, needed = trained_ids(base), embedding_rows(base), needed_rows(base)
    if needed != rows:
        model.resize_token_embeddings(needed, mean_resizing=False)
    elif not ids:
        return
    stock, tokenizer = base.stock_tokenizer(), base.tokenizer()
    new = [index for index in ids if index >= min(rows, len(stock))]
    weights = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    for weight in weights if new or needed > rows else ():
        weight.data = weight.data.clone()  # It may be a view of the checkpoint's file.
        weight[rows:] = 0
        for index in new:
            token = tokenizer.convert_ids_to_tokens(index)
            pieces = stock(token, add_special_tokens=False, split_special_tokens=True)["input_ids"]
            if token in base.vocabulary.stops and stock.eos_token not in (None, token):
                pieces = [stock.eos_token_id]
            weight[index] = (
                weight[[piece for piece in pieces if piece < rows] or [0]].float().mean(0)
            )


def closing(base: Base, tokenizer: Any) -> dict[int, int]:
    """For each stop that the base model's generation config lacks, one that it has.

    peft loads that config, and not an adapter's. So an adapter also learns to follow its end of
    turn with a token at which the base model stops.
    """
    stock, added = stop_ids_of(stock_generation(base)), tokenizer.added_tokens_decoder
    usable = [index for index in stock if index in added]
    stops = tokenizer.convert_tokens_to_ids(list(base.vocabulary.stops))
    return {stop: usable[0] for stop in stops if stop not in stock and usable}


def adapter_ids(base: Base) -> list[int]:
    """The token rows that an adapter trains.

    A closing token's must train, to differ from the stop's.
    """
    ids = trained_ids(base)
    return sorted({*ids, *closing(base, base.tokenizer()).values()}) if ids else []


def stop_where_answers_end(base: Base, tokenizer: Any) -> list[int]:
    """Changes the tokenizer's EOS if it must. Returns the ids at which generation must stop."""
    stock, ids = stop_ids_of(stock_generation(base)), tokenizer.get_vocab()
    stops = [stop for stop in base.vocabulary.stops if stop in ids]
    if stops and stops[0] != tokenizer.eos_token and ids[stops[0]] not in stock:
        if isinstance(template := tokenizer.chat_template, str) and "eos_token" in template:
            was = json.dumps(tokenizer.eos_token or "", ensure_ascii=False)
            tokenizer.chat_template = f"{{% set eos_token = {was} %}}{template}"
        tokenizer.eos_token = stops[0]
    return [*(ids[stop] for stop in stops if ids[stop] not in stock), *stock]


def missed_stop(stops: tuple[str, ...], exported: Base) -> str | None:
    """The first of the trained stops at which the export's generation would go on."""
    tokenizer, stop_ids = exported.stock_tokenizer(), stop_ids_of(stock_generation(exported))
    for stop in stops:
        ids = tokenizer(stop, add_special_tokens=False)["input_ids"]
        if len(ids) != 1 or ids[0] not in stop_ids:
            return stop
    return None
