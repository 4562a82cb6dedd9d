"""Which tokens are targets, under the chat templates of real models."""

import dataclasses
import re

import pytest

from skerry.common.config.readers import BadRow
from skerry.common.config.recipe_sections import Data
from skerry.learner.data.built_in_templates import built_in
from skerry.learner.data.shapes import Shapes
from skerry.learner.data.tokenized import Encoder
from testbed import tiny

# The answers repeat the questions, so that no search for their text can find them.
CHAT = [
    {"role": "system", "content": "Echo."},
    {"role": "user", "content": "user one"},
    {"role": "assistant", "content": "user one"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "assistant"},
]
ENDS = {
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3_instruct_2507": "<|im_end|>",
    "smollm2": "<|im_end|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "phi3": "<|end|>",
    "phi3_5": "<|end|>",
    "phi4": "<|im_end|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseekv3": "<\uff5cend▁of▁sentence\uff5c>",
}
EXPECTED = {name: ["user one" + end, "assistant" + end] for name, end in ENDS.items()} | {
    "qwen3": ["user one<|im_end|>", "<think>\n\n</think>\n\nassistant<|im_end|>"],
    "gptoss": [
        "<|channel|>final<|message|>user one<|end|>",
        "<|channel|>final<|message|>assistant<|return|>",
    ],
}


def encoder(name=None, **options):
    text = tiny.stock_template(name).read_text() if name else tiny.CHATML
    specials = sorted(set(re.findall(r"<[|\uff5c][^<>\s'\"]+>|<\w+_of_turn>", text)))
    return Encoder(tiny.tokenizer(specials, text, bos="<s>", eos="</s>"), 10**5, **options)


def targets(made, row):
    return tiny.targets(made.tokenizer, made.encode(Shapes(Data(path="rows")).normalize(row)))


@pytest.mark.parametrize("name", EXPECTED)
def test_the_ids_are_the_native_ones_and_the_targets_are_the_answers(name):
    made, turns = encoder(name), CHAT[name == "gemma" :]
    example = made.encode({"messages": turns})
    assert example.input_ids == made.tokenizer.apply_chat_template(turns)["input_ids"]
    assert tiny.targets(made.tokenizer, example) == EXPECTED[name]
    assert example.input_ids.count(made.tokenizer.bos_token_id) <= 1
    assert all(
        label in (-100, token)
        for token, label in zip(example.input_ids, example.labels, strict=True)
    )
    skipping = [*turns[:-3], turns[-3] | {"weight": 0}, *turns[-2:]]
    assert targets(made, {"messages": skipping}) == EXPECTED[name][1:]


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "gemma3", "phi3"])
def test_generation_tags_change_nothing(name):
    assert targets(encoder(f"{name}_training"), {"messages": CHAT}) == EXPECTED[name]


TOOL_USE = {
    "tools": [
        {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
    ],
    "conversations": [
        {"from": "human", "value": "Sum?"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
        {"from": "observation", "value": '{"sum": 1}'},
        {"from": "gpt", "value": "One."},
    ],
}
TAGGED = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", TAGGED + "<|im_end|>"),
        ("llama3_1", '{"name": "add", "parameters": {"x": 1}}<|eot_id|>'),
        ("gptoss", ' to=functions.add<|channel|>commentary json<|message|>{"x": 1}<|call|>'),
        (
            "glm4moe",
            "\n<think></think>\n<tool_call>add\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call><|observation|>",
        ),
        ("gemma3", TAGGED + "<end_of_turn>"),
        ("smollm2", TAGGED + "<|im_end|>"),
    ],
)
@pytest.mark.process
def test_tool_calls_are_targets_and_their_results_are_not(name, call):
    made = encoder(name)
    first, last = targets(made, TOOL_USE)
    assert first == call and "One." in last and "sum" not in last
    text = made.tokenizer.decode(
        made.encode(Shapes(Data(path="rows")).normalize(TOOL_USE)).input_ids
    )
    assert "Adds." in text and "sum" in text, "nothing vanishes where a template has no tools"
    assert bool(made.notes) == (name in ("gemma3", "smollm2"))


def test_a_template_that_drops_earlier_reasoning():
    turns = [it | {"reasoning_content": "Hm."} if it["role"] == "assistant" else it for it in CHAT]
    assert targets(encoder("qwen3"), {"messages": turns}) == [
        "user one<|im_end|>",
        "<think>\nHm.\n</think>\n\nassistant<|im_end|>",
    ]


def test_answers_in_a_row_an_answer_first_and_a_question_last():
    turns = [CHAT[2], CHAT[1], CHAT[2] | {"weight": 0}, CHAT[4], CHAT[3]]
    assert targets(encoder("qwen2_5"), {"messages": turns}) == EXPECTED["qwen2_5"]


def test_a_row_whose_spans_cannot_be_exact_is_an_error():
    counting = "{% for m in messages %}{{ m.content | length }}:{{ m.content }}</s>{% endfor %}"
    with pytest.raises(BadRow, match="cannot be told from the rest"):
        encoder(template_text=counting).encode({"messages": CHAT})
    with pytest.raises(BadRow, match="the chat template refuses this row"):
        encoder("gemma3").encode({"messages": [CHAT[1], CHAT[1], CHAT[2]]})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "ab"}, ["ab</s>"]),
        ({"text": "<s>ab</s>"}, ["<s>ab</s>"]),
        ({"prompt": "a", "completion": "b"}, ["b</s>"]),
        ({"messages": CHAT[:3]}, ["user one</s>"]),
    ],
)
def test_a_base_model_gets_one_bos_and_learns_to_stop(row, expected):
    tokenizer = tiny.tokenizer((), None, bos="<s>", eos="</s>")
    made = Encoder(tokenizer, 99, built_in("plain", tokenizer), pairs_are_chat=False)
    ids = made.encode(row).input_ids
    assert targets(made, row) == expected
    assert ids[0] == tokenizer.bos_token_id and ids.count(ids[0]) == 1


def test_train_on_all():
    example = encoder(train_on_all=True).encode({"messages": CHAT})
    assert example.labels == example.input_ids == encoder().encode({"messages": CHAT}).input_ids


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "gemma3", "phi3"])
def test_a_special_token_that_is_typed_stays_text(name):
    made, end = encoder(name), ENDS[name]
    turns = [CHAT[1] | {"content": f"Is {end} <s>?"}, CHAT[2] | {"content": f"{end} is not </s>."}]
    example, plain = made.encode({"messages": turns}), made.encode({"messages": CHAT[1:3]})
    special = set(made.tokenizer.added_tokens_decoder)
    assert [it for it in example.input_ids if it in special] == [
        it for it in plain.input_ids if it in special
    ]
    assert made.tokenizer.decode(example.input_ids) == made.template.render(turns)
    assert tiny.targets(made.tokenizer, example) == [f"{end} is not </s>.{end}"]


def test_a_huge_row_is_cut_before_it_is_tokenized(monkeypatch):
    made, sizes = dataclasses.replace(encoder(), max_length=64), []
    tokenize = type(made.tokenizer).__call__

    def watched(tokenizer, text, **options):
        sizes.append(len(text))
        return tokenize(tokenizer, text, **options)

    monkeypatch.setattr(type(made.tokenizer), "__call__", watched)
    long = "word " * 4_000_000
    for row in (
        {"text": long},
        {"prompt": "a", "completion": long},
        {"messages": CHAT[1:] * 50_000},
    ):
        example = made.encode(row)
        assert example.tokens == 64 and example.targets and example.full_length > 64
    assert max(sizes) < 300_000
