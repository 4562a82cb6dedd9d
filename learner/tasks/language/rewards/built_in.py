"""The rewards that a recipe can name without a file."""

import re
from decimal import Decimal
from typing import Any

from skerry.common.config.recipe_sections import Reward

# A minus sign after a digit or a bracket is a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)")
# What comes before the last digits of 2,5 and 3/4 and 1e5, which are no numbers by themselves.
_JOINED = re.compile(r"\d([,./:^ \xa0\u202f]|[eE][+-]?)\Z")


def score(reward: Reward, completions: list[Any], columns: dict[str, list[Any]]) -> list[float]:
    texts = [said if isinstance(said, str) else said[-1]["content"] for said in completions]
    if reward.name == "regex":
        return [float(bool(re.search(reward.pattern or "", text))) for text in texts]
    column = reward.column or "answer"
    if (right := columns.get(column, [None])[0]) in (None, "", []):
        raise ValueError(f"the row has no {column}. Name the right answer's column in `column`")
    answers = [_as_text(own) for own in (right if isinstance(right, list) else [right])]
    read = _last_number if reward.name == "last_number" else str.strip
    if reward.name == "last_number" and (unclear := next(filter(_is_unclear, answers), None)):
        raise ValueError(
            f"the row's {column} ends in {unclear[-20:]!r}, which is not one plain number. Write "
            "it as 1234.5, or take exact_match"
        )
    accepted = set(map(read, answers))
    if accepted == {None}:
        raise ValueError(f"the row's {column} holds no number")
    given = (_final_answer(text, reward.pattern) for text in texts)
    return [float(text is not None and read(text) in accepted - {None}) for text in given]


def _as_text(value: Any) -> str:
    """Tables make 7.0 of a 7, and Python 1e-05 of a small number."""
    return f"{Decimal(str(value)).normalize():f}" if isinstance(value, float) else str(value)


def _final_answer(text: str, pattern: str | None) -> str | None:
    """What follows any reasoning; and of that, with a pattern, its last match or first group."""
    text = text.rpartition("</think>")[2]
    if pattern is None:
        return text
    matches = list(re.finditer(pattern, text))
    return matches[-1][1 if matches[-1].re.groups else 0] if matches else None


def _is_unclear(answer: str) -> bool:
    numbers = list(_NUMBER.finditer(answer))
    return bool(numbers and _JOINED.search(answer[: numbers[-1].start()]))


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\u2212", "-"))
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None
