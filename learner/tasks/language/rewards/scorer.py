"""Scores a question's completions with each reward. A reward that fails costs only that group."""

import contextlib
import itertools
import logging
import math
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from skerry.common import goals
from skerry.common.config.recipe_sections import Reward
from skerry.common.errors import SkerryError
from skerry.common.process import lifetime
from skerry.learner.client.inputs import RunInputs, require_trust
from skerry.learner.data.chat_template import said
from skerry.learner.data.questions import Question
from . import worker
from .worker import Reply

log = logging.getLogger(__name__)

_LOGGED = 20


@dataclass(frozen=True)
class Answer:
    text: str
    ids: list[int]
    is_truncated: bool = False


@dataclass(frozen=True)
class Scores:
    values: dict[str, list[float | None]]
    """For each reward, a value for each answer. Empty after a failure."""
    failure: str | None = None


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        code = f"from {worker.__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            process = subprocess.Popen(
                lifetime.tied_to_parent([sys.executable, "-P", "-c", code]),
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a reward prints stays out of a command's JSON.
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.end = weakref.finalize(self, _end, process)

    def ask(self, reward: Reward, given: dict[str, Any] | None) -> Reply:
        """Ends the process if it does not answer. Loading a reward may take any time."""
        try:
            self._connection.send((reward, given))
            if self._connection.poll(reward.timeout_seconds if given else None):
                reply: Reply = self._connection.recv()
                return reply
            failure = f"it takes over {reward.timeout_seconds:g} s (timeout_seconds)"
        except (EOFError, OSError):
            failure = "it ends its process"
        self.end()
        return Reply(failure=failure)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Scorer:
    def __init__(self, inputs: RunInputs) -> None:
        """Loads the rewards, and refuses those that do not load."""
        recipe = inputs.run.recipe
        require_trust(recipe, inputs.trust_remote_code)
        files = dict(zip(recipe.code_files, inputs.files("script"), strict=False))
        self._rewards = {
            name: reward.model_copy(update={"name": f"{files[reward.place]}:{reward.function}"})
            if reward.place in files
            else reward
            for name, reward in zip(recipe.reward_names, recipe.rewards, strict=True)
        }
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=0, epoch=0.0)
        """The fleet's, in place of one trainer's."""
        self._failures = itertools.count()
        self._worker = self._start()

    def _start(self) -> _Worker:
        started = _Worker()
        for reward in self._rewards.values():
            if failure := started.ask(reward, None).failure:
                raise SkerryError(f"rewards: {reward.name} does not load: {failure}")
        return started

    def score(self, question: Question, answers: Sequence[Answer]) -> Scores:
        """Calls each reward as TRL would, on this one group."""
        is_chat, count = not isinstance(question.prompt, str), len(answers)
        given: dict[str, Any] = {name: [cell] * count for name, cell in question.columns.items()}
        given |= {
            "prompts": [question.prompt] * count,
            "completions": [[said("assistant", a.text)] if is_chat else a.text for a in answers],
            "completion_ids": [answer.ids for answer in answers],
            "trainer_state": self.trainer_state,
        }
        values = {}
        for name, reward in self._rewards.items():
            if not self._worker.end.alive:
                self._worker = self._start()
            if (reply := self._worker.ask(reward, given)).failure:
                return Scores({}, f"The reward {name} fails: {reply.failure.rstrip('.')}.")
            values[name] = reply.values
        return Scores(values)

    def score_and_log(self, question: Question, answers: Sequence[Answer]) -> Scores:
        if (scores := self.score(question, answers)).failure and next(self._failures) < _LOGGED:
            log.warning("%s The prompt is %r.", scores.failure, question.text[:100])
        return scores

    def figures(self, questions: Sequence[Question], answers: Sequence[Answer]) -> dict[str, float]:
        """The means over one answer to each question."""
        pairs = zip(questions, answers, strict=True)
        scored = [self.score_and_log(question, [answer]) for question, answer in pairs]
        each: dict[str, list[float | None]] = {
            name: [scores.values[name][0] for scores in scored if not scores.failure]
            for name in self._rewards
        }
        weights = [reward.weight for reward in self._rewards.values()]
        totals = [
            math.fsum(weight * (value or 0) for weight, value in zip(weights, row, strict=True))
            for row in zip(*each.values(), strict=True)
        ]
        columns: dict[str, Sequence[float | None]] = {goals.REWARD: totals, **each}
        columns[goals.LENGTH] = [len(answer.ids) for answer in answers]
        columns[goals.TRUNCATED] = [answer.is_truncated for answer in answers]
        if any(scores.failure for scores in scored):
            columns[goals.FAILED] = [bool(scores.failure) for scores in scored]
        known = {name: [v for v in column if v is not None] for name, column in columns.items()}
        return {name: statistics.fmean(values) for name, values in known.items() if values}
