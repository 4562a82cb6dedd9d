"""Keeps a special token that is typed in a row's text from becoming that token.

Before the template is applied, its first character is moved to a private plane of Unicode, which
keeps every offset. Afterwards the two spellings trade places. A copy of the tokenizer then reads
the moved spelling as the token, and the plain one as text.
"""

import copy
import functools
import re
from collections.abc import Collection, Iterable
from typing import Any

import tokenizers

from skerry.common.config.readers import BadRow

_PRIVATE_PLANE = 0xF0000


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class TypedTokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._special = {
            at: token for at, token in added if token.special and token.content[0] < "\ufffe"
        }
        plain = [token.content for token in self._special.values()]
        self._moved = {token: chr(_PRIVATE_PLANE + ord(token[0])) + token[1:] for token in plain}
        self._traded = self._moved | {moved: plain for plain, moved in self._moved.items()}
        self.pattern, self._either = any_of(self._moved), any_of(self._traded)

    def hidden(self, value: Any, kept: Collection[str] = ()) -> Any:
        """The value with its special tokens moved, except those that are `kept`."""
        if isinstance(value, str):
            return self.pattern.sub(
                lambda match: match[0] if match[0] in kept else self._moved[match[0]], value
            )
        if isinstance(value, dict):
            return {key: self.hidden(item, kept) for key, item in value.items()}
        return [self.hidden(item, kept) for item in value] if isinstance(value, list) else value

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids and offsets of a rendering of hidden values."""
        backend, real_ids = self._copy
        traded = self._either.sub(lambda match: self._traded[match[0]], text)
        found = backend.encode(traded, add_special_tokens=False)
        return [real_ids.get(index, index) for index in found.ids], found.offsets

    @functools.cached_property
    def _copy(self) -> tuple[Any, dict[int, int]]:
        if not self._tokenizer.is_fast:
            raise BadRow("its text holds a special token, which this tokenizer cannot spell out.")
        backend = copy.deepcopy(self._tokenizer.backend_tokenizer)
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._moved[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=False,
                )
                for token in self._special.values()
            ]
        )
        backend.encode_special_tokens = True
        moved = ((self._moved[token.content], at) for at, token in self._special.items())
        return backend, {backend.token_to_id(text): at for text, at in moved}
