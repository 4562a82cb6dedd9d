"""Two tasks of reinforcement learning for `tiny_fleet`. A prompt and an answer are six digits."""

import functools
from dataclasses import dataclass

import torch
from torch.nn import functional

from testbed.tiny_fleet import WIDTH, Task

DIGITS, GENERATIONS, HELD_OUT = 6, 8, 2000


@functools.cache
def prompts():
    """The held-out ones come first."""
    return torch.randint(10, (20_000, DIGITS), generator=torch.Generator().manual_seed(1))


def next_digits(model, asked, begun):
    """The logits of each digit of the answer, up to the one after `begun`."""
    ids = torch.cat([asked, 10 + begun], 1)
    hidden = model.layers(model.embed[ids] + model.embed_place[: ids.shape[1]])[:, DIGITS - 1 :]
    return functional.layer_norm(hidden, (WIDTH,)) @ model.lm_head[:10].T


def surprise(model, asked, answers):
    """For each digit of the answers, minus its log-probability."""
    logits = next_digits(model, asked, answers[:, :-1])
    return -logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]


@torch.no_grad()
def answer(model, asked, generator=None):
    begun = asked[:, :0]
    while begun.shape[1] < DIGITS:
        chances = next_digits(model, asked, begun)[:, -1].softmax(-1)
        begun = torch.cat([begun, torch.multinomial(chances, 1, generator=generator)], 1)
    return begun


def sorting(asked, answers):
    """1 for the prompt's digits in order, and else 0. There is one right answer."""
    return (answers == asked.sort().values).all(1).float()


def avoiding(asked, answers):
    """The share of the prompt's missing digits that the answer has. Many answers are right."""
    in_prompt, in_answer = (functional.one_hot(ids, 10).any(1) for ids in (asked, answers))
    return (in_answer & ~in_prompt).sum(1) / (~in_prompt).sum(1).clamp(max=DIGITS)


REWARDS = {"sorting": sorting, "avoiding": avoiding}


@dataclass(frozen=True)
class Warming(Task):
    """Supervised sorting. A few steps of it make the policy that both tasks start from."""

    def rows(self):
        return prompts()[HELD_OUT:]

    def loss(self, model, indexes):
        asked = self.rows()[indexes]
        return surprise(model, asked, asked.sort().values).mean()


@dataclass(frozen=True)
class Grpo(Warming):
    """GRPO with TRL's defaults: one update on each group, and no reference. `text` is a reward."""

    @property
    def first_rate(self):
        return 0.004 if self.method == "lora" else 0.001

    def loss(self, model, indexes):
        asked = self.rows()[indexes].repeat_interleave(GENERATIONS, 0)
        answers = answer(model, asked)
        deviation, mean = torch.std_mean(
            rewards := REWARDS[self.text](asked, answers).view(-1, GENERATIONS), 1, keepdim=True
        )
        advantages = (rewards - mean) / (deviation + 1e-4)
        return (advantages.view(-1, 1) * surprise(model, asked, answers)).mean()

    def held_out_reward(self, model):
        asked, seeded = prompts()[:HELD_OUT].repeat(2, 1), torch.Generator().manual_seed(0)
        return REWARDS[self.text](asked, answer(model, asked, seeded)).mean().item()

    def held_out_loss(self, model):
        """What the search for the best rate lowers."""
        return 1 - self.held_out_reward(model)
