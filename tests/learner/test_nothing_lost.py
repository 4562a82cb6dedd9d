"""What a row holds is trained, or is named: for generated rows, under all of TRL's templates."""

import itertools
import json
import random

import pytest

from skerry.common.config.readers import BadRow
from skerry.common.config.recipe_sections import Data
from skerry.common.errors import SkerryError
from skerry.learner.data.pairs import PairEncoder
from skerry.learner.data.preferences import PreferenceShapes
from skerry.learner.data.shapes import Shapes
from testbed import tiny
from .test_loss_mask import CHAT, encoder, targets

TEMPLATES = sorted(path.stem for path in tiny.stock_template("any").parent.glob("*.jinja"))
DATA = Data(path="rows")


class Writer:
    """Makes up rows. Each text has a word of its own, whose kind is noted in `words`."""

    def __init__(self, seed):
        self.pick, self.words, self._numbers = random.Random(seed), {}, itertools.count(1000)

    def word(self, kind):
        self.words[word := f"w{next(self._numbers)}x"] = kind
        return word

    def text(self, kind):
        form = self.pick.choice(["{}", "{}.", 'Say "{}"\nagain', "{} café 好", " {} \\ it's\n"])
        return form.format(self.word(kind))

    def maybe(self, chance=0.3):
        return self.pick.random() < chance

    def answer(self):
        turn = {"role": "assistant", "content": self.text("an answer")}
        if self.maybe():
            turn["reasoning_content"] = self.text("reasoning")
        elif self.maybe():
            turn["content"] = f"<think>{self.text('reasoning')}</think>{turn['content']}"
        return turn

    def tool_use(self):
        calls = [
            {"name": "look", "arguments": {"what": self.text("a tool call")}}
            for _ in range(self.pick.choice([1, 2]))
        ]
        beside = self.text("the text beside a tool call") if self.maybe() else ""
        results = [{"role": "tool", "content": self.text("a tool's result")} for _ in calls]
        return [{"role": "assistant", "content": beside, "tool_calls": calls}, *results]

    def prompt(self):
        """The columns of a conversation that waits for its last answer."""
        turns, has_tools = [], self.maybe(0.4)
        if self.maybe(0.5):
            turns.append({"role": "system", "content": self.text("the system turn")})
        for _ in range(self.pick.choice([1, 2])):
            turns.append({"role": "user", "content": self.text("a user's turn")})
            turns += self.tool_use() if has_tools and self.maybe(0.7) else []
            turns.append(None)
        turns = [turn or self.answer() for turn in turns[:-1]]
        if not has_tools:
            return turns, {}
        what = {"type": "string", "description": self.word("a tool's definition")}
        parameters = {"type": "object", "properties": {"what": what}}
        tool = {"name": "look", "description": self.word("a tool's definition")}
        return turns, {"tools": [tool | {"parameters": parameters}]}

    def conversation(self):
        turns, more = self.prompt()
        return {"messages": [*turns, self.answer()], **more}

    def pair(self):
        (turns, more), good, bad = self.prompt(), self.answer(), self.answer()
        cut = self.pick.randrange(len(turns) + 1)
        prompt, shared = turns[:cut], turns[cut:]
        forms = [
            {"prompt": prompt, "chosen": [*shared, good], "rejected": [*shared, bad]},
            {"prompt": turns, "chosen": [*turns, good], "rejected": [*turns, bad]},
            {"messages": [*turns, good], "rejected_response": bad},
            {"chosen": json.dumps({"messages": [*turns, good]}), "rejected": [*turns, bad]},
        ]
        return self.pick.choice(forms) | more


def context(side):
    return list(itertools.takewhile(lambda label: label == -100, side.labels))


def check_generated_rows(name, seeds):
    try:
        single = encoder(name)
        single.encode({"messages": CHAT[1:3]})
    except (SkerryError, BadRow) as error:
        pytest.skip(f"refused whole, and not in silence: {error}")
    paired, encoded = PairEncoder(single.tokenizer, single.max_length), 0
    for seed in seeds:
        writer, is_pair = Writer(f"{name}{seed}"), seed % 2
        row = writer.pair() if is_pair else writer.conversation()
        shapes, made = (PreferenceShapes, paired) if is_pair else (Shapes, single)
        standard = shapes(DATA).normalize(row)
        try:
            example = made.encode(standard)
        except BadRow:  # The row is dropped, and counted with this reason.
            continue
        encoded += 1
        text = "".join(made.tokenizer.decode(side.input_ids) for side in example.sides)
        lost = {kind for word, kind in writer.words.items() if word not in text}
        assert lost == example.left_out, f"seed {seed}: {row}\n{text}"
        first, *others = (side.input_ids[: len(context(side))] for side in example.sides)
        assert all(other == first for other in others), (seed, row)
    assert encoded >= len(seeds) / 3


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_content_is_lost_in_silence_and_both_sides_share_a_context(name):
    check_generated_rows(name, range(6))


@pytest.mark.long
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_same_on_many_more_rows(name):
    check_generated_rows(name, range(6, 66))


def test_a_system_turn_that_shows_only_before_a_last_question_opens_the_first():
    template = (
        "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content }}{% endif %}"
        "{{ m.content }}</s>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    made = encoder(template_text=template)
    example = made.encode({"messages": CHAT[:3]})
    assert "Echo.\n\nuser one" in made.tokenizer.decode(example.input_ids) and made.notes


def test_the_last_answers_reasoning_is_trained_though_the_template_cuts_it():
    answer = CHAT[2] | {"content": "<think>\nHm.</think>Yes"}
    made = encoder("deepseek_r1_distill")
    first, last = targets(made, {"messages": [CHAT[1], answer] * 2})
    assert "Hm." not in first and "Hm.</think>Yes" in last and made.left_out == {"reasoning"}


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_calls_get_a_turn_each_where_a_template_takes_one(name):
    calls = [{"name": tool, "arguments": {}} for tool in ("tides", "wind")]
    results = [{"role": "tool", "content": text} for text in ("high", "calm")]
    turns = [CHAT[1], CHAT[2] | {"content": "", "tool_calls": calls}, *results, CHAT[2]]
    tides, wind, _ = targets(encoder(name), {"messages": turns})
    assert "tides" in tides and "wind" in wind


def test_check_counts_what_is_left_out_and_names_a_row(inputs, tmp_path):
    rows = [{"messages": CHAT[1:3]}, *[{"messages": [CHAT[1] | {"name": "Ada"}, CHAT[2]]}] * 2]
    found = inputs(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)).survey(0)
    assert found.facts["left_out"] == {"a speaker's name": 2}
    assert any(
        "2 rows lose a speaker's name" in str(line) and "line 2" in line for line in found.text
    )
    assert any("a speaker's name" in note for note in found.facts["notes"])


def test_the_recipe_names_speakers(read):
    turns = [{"speaker": "Customer", "text": "Hi"}, {"speaker": "agent", "text": "Hello"}]
    with pytest.raises(SkerryError, match=r"'customer'.*data\.roles"):
        read("rows.jsonl", json.dumps({"dialog": turns}))
    (row,) = read("rows.jsonl", roles={"customer": "user", "Agent": "assistant"})
    assert [turn["role"] for turn in row["messages"]] == ["user", "assistant"]
