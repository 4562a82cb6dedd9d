"""Has a model answer held-out questions, and tries the rewards for `skerry check`."""

import functools
from collections.abc import Sequence
from typing import Any

from skerry.common.errors import SkerryError
from skerry.learner.data.questions import Question
from skerry.learner.device.parallel import Replicated
from skerry.learner.tasks.language.generation import Speaker
from .scorer import Answer, Scorer

_AT_ONCE = 32
TRIED_ROWS = 4


def answers(
    speaker: Speaker, strategy: Replicated, questions: Sequence[Question], most_tokens: int
) -> list[Answer]:
    """The likeliest tokens, so that a measurement repeats. Every rank generates all of them."""
    size = 1 if any(question.seen for question in questions) else _AT_ONCE
    while size:
        passes = [
            functools.partial(speaker.complete, questions[start : start + size], most_tokens)
            for start in range(0, len(questions), size)
        ]
        if (batches := strategy.attempt(passes, backward=False)) is not None:
            decode = functools.partial(speaker.tokenizer.decode, skip_special_tokens=True)
            completions = (ids for batch in batches for ids in batch)
            return [
                Answer(decode(ids), ids, ids[-1] not in speaker.stop_ids) for ids in completions
            ]
        size //= 4
    raise SkerryError("An answer to a held-out row does not fit the GPU. Lower its max_new_tokens.")


def trials(scorer: Scorer, questions: Sequence[Question], tokenizer: Any) -> list[dict[str, Any]]:
    """The rewards of each row's own answer, if it has one, and of an answer that says nothing."""
    found, end = [], [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for question in questions:
        own = question.columns.get("answer")
        own = own[0] if isinstance(own, list) and own else own
        texts = ["I do not know."] if own in (None, "") else [str(own), "I do not know."]
        encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        given = [Answer(text, encode(text) + end) for text in texts]
        scores = scorer.score(question, given)
        found.append(
            {"prompt": question.text, "completions": texts}
            | {"rewards": scores.values, "failure": scores.failure}
        )
    return found
