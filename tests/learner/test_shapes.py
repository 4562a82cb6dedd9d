"""Every shape of row gives the same conversation, and nothing of it is left out in silence."""

import json
import math

import numpy as np
import pytest

from skerry.common.errors import SkerryError
from testbed import tiny
from tests.learner.test_sources import as_parquet
from tests.support import only

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Add\n1 2"},
    {"role": "assistant", "content": "3"},
]
SPEAKERS = {"user": "human", "assistant": "gpt"}
EARLIER = {"history": [["Hi", "Hello"]]}
PAIR = {"prompt": "Add", "completion": "3"}
PROSE = "The sum is carried over from the page before this one."


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "id": 7, "prompt": "ignored"},
        {"messages": json.dumps(CHAT)},
        {"messages": repr(CHAT)},
        {"messages": str(np.array([it | {"name": math.nan} for it in CHAT]))},
        {"messages": [it | {"content": [{"type": "text", "text": it["content"]}]} for it in CHAT]},
        {
            "system": "Be brief.",
            "tools": "[]",
            "conversations": [
                {"from": SPEAKERS[it["role"]], "value": it["content"]} for it in CHAT[1:]
            ],
        },
        {
            "system": [{"text": "Be brief."}],
            "messages": [it | {"content": [{"text": it["content"]}]} for it in CHAT[1:]],
        },
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [
                {
                    "role": it["role"].replace("assistant", "model"),
                    "parts": [{"text": it["content"]}],
                }
                for it in CHAT[1:]
            ],
        },
        {"system": "Be brief.", **EARLIER, "instruction": "Add", "input": "1 2", "output": 3},
        {"system_prompt": "Be brief.", **EARLIER, "question": "Add", "context": "1 2", "answer": 3},
        {"system": "Be brief.", **EARLIER, "query": "Add\n1 2", "input": math.nan, "response": "3"},
        {"system": "Be brief.", "history": CHAT[1:3], **PAIR, "input": "1 2", "label": "sums"},
        {
            "system": "Be brief.",
            "instruction": "Add",
            "instances": [{**EARLIER, "input": "1 2", "output": "3"}],
        },
    ],
)
def test_each_shape_gives_the_same_conversation(read, row):
    assert read("a.jsonl", json.dumps(row)) == [{"messages": CHAT}]


@pytest.mark.parametrize("spelt", [lambda it: it, json.dumps, repr])
def test_the_answers_in_a_prompt_are_context(read, spelt):
    (row,) = read("a.jsonl", lines({"prompt": spelt(CHAT[:4]), "completion": spelt(CHAT[4:])}))
    assert [turn.get("weight") for turn in row["messages"]] == [0, 0, 0, 0, None]


def test_an_answer_that_is_an_object_and_reasoning_beside_one(read):
    rows = PAIR | {"completion": {"süm": [3]}}, PAIR | {"reasoning": "Count."}
    first, second = read("a.jsonl", lines(*rows))
    assert first["completion"] == '{"süm": [3]}'
    assert second["messages"][1] == {"role": "assistant", "content": "3", "reasoning": "Count."}


def test_named_columns_win(read):
    row = json.dumps({"q": "a", "chosen": "b", "rejected": PROSE, "text": "other", "prompt": "c"})
    columns = {"prompt": "q", "completion": "chosen"}
    assert read("a.jsonl", row, columns=columns) == [{"prompt": "a", "completion": "b"}]
    with pytest.raises(SkerryError, match=r"data\.columns asks for q and answer"):
        read("a.jsonl", '{"q": "a"}', columns={"prompt": "q", "completion": "answer"})


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "text": PROSE},
        {
            "input_ids": "[5, 6, 7, 0]",
            "completion_mask": [0, 1, 1, 1],
            "attention_mask": [1, 1, 1, 0],
        },
    ],
)
def test_rows_that_are_tokenized_already(inputs, tmp_path, row):
    tiny.write_jsonl(tmp_path / "a.jsonl", [row, {"input_ids": [5, 6]}, {"input_ids": [5, 9999]}])
    rows = only(inputs("a.jsonl").data.all_rows())
    assert (rows[0].input_ids, rows[0].labels, rows[1].labels) == ([5, 6, 7], [-100, 6, 7], [5, 6])
    assert "token id 9999" in rows[2].reason


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0.0},
        {"loss": False},
        {"loss_mask": 0},
        {"Loss_Weight": "0"},
        {"masked": True},
        {"trainable": "false"},
        {"do_not_train": 1},
        {"weight": 1, "train": False},
    ],
)
def test_a_turn_that_is_marked_is_not_trained(read, mark):
    turns = [CHAT[1], CHAT[2] | mark, CHAT[3], CHAT[4] | {"masked": False, "loss": True}]
    (row,) = read("a.jsonl", lines({"messages": turns}))
    assert [it.get("weight") for it in row["messages"]] == [None, 0, None, None]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("background", PAIR | {"background": PROSE}),
        ("choices", PAIR | {"choices": ["3", "4"]}),
        ("context", {"messages": CHAT, "context": "Base 3."}),
        ("system", {"messages": CHAT, "system": "Be kind."}),
        ("image_url", PAIR | {"image_url": "a.png"}),
        ("labels", {"text": "a", "labels": [-100, 4]}),
        ("sample_weight", PAIR | {"sample_weight": 0.5}),
        ("label", PAIR | {"label": 1}),
        ("label", PAIR | {"label": "False"}),
        ("chosen", {"messages": CHAT, "chosen": "a"}),
        ("kto_tag", {"messages": CHAT, "kto_tag": False}),
        ("mask", {"messages": [CHAT[1], CHAT[2] | {"mask": 1}]}),
        ("weight", {"messages": [CHAT[1], CHAT[2] | {"weight": 0.5}]}),
        ("scratchpad", {"messages": [CHAT[1], CHAT[2] | {"scratchpad": PROSE}]}),
    ],
)
def test_what_would_change_the_lesson_is_refused_until_it_is_ignored(inputs, read, name, row):
    with pytest.raises(SkerryError, match=rf'{name}.*`data.ignore_columns: \["{name}"\]`'):
        read("a.jsonl", lines(row))
    assert name in inputs("a.jsonl", ignore_columns=name).survey(0).facts["columns"]["left"]


def test_what_is_harmless_or_repeated_is_only_named(inputs, tmp_path):
    more = {"id": 1, "source": PROSE, "text": f"{PROSE} Add => 3", "reviewed": True}
    tiny.write_jsonl(tmp_path / "a.jsonl", [PAIR | more | {"label": it} for it in range(3)])
    report = inputs("a.jsonl").survey(0).facts
    assert report["columns"] == {"used": ["prompt", "completion"], "left": [*more, "label"]}
    assert "id, source, text, reviewed, label" in report["notes"][0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"messages": [CHAT[1], {"role": "assistant", "contnet": "3"}]}],
            "keys are role, contnet",
        ),
        ([PAIR | {"split": "test"}, PAIR | {"split": "train"}], "rows of several splits"),
        ([{"messages": [CHAT[1] | {"content": [{"image": {}}]}]}], "trains on text only"),
        ([{"input_ids": [1, 2], "labels": [1]}], "as long as input_ids"),
    ],
)
def test_other_refusals(read, rows, message):
    with pytest.raises(SkerryError, match=message):
        read("a.jsonl", lines(*rows))


def test_empty_cells_are_not_trained(inputs, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nAdd,3\n,4\nAdd,NaN\nAdd,nan\n")
    assert inputs("a.csv").survey(0).facts["dropped"] == {"an empty question": 1, "no answer": 2}
    turns = [CHAT[1], CHAT[2] | {"content": math.nan}, *CHAT[3:]]
    task = inputs(tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}]))
    assert tiny.targets(task.data.tokenizer, only(task.data.all_rows())[0]) == ["3<|im_end|>"]


def tool_row(name, **turn):
    schema = {
        "name": name,
        "parameters": {"type": "object", "properties": {name: {"type": "string"}}},
    }
    call = {"function": {"name": name, "arguments": turn.pop("arguments", {name: "x"})}}
    answer = {"role": "assistant", "tool_calls": [call], **turn}
    return {"messages": [CHAT[1], answer], "tools": [{"type": "function", "function": schema}]}


def test_tool_calls_are_alike_however_they_are_spelled(read):
    spellings = [
        {},
        {"content": None},
        {"content": ""},
        {"content": []},
        {"arguments": '{"f": "x"}'},
        {"arguments": json.dumps('{"f": "x"}')},
        {"tool_calls": [{"name": "f", "args": {"f": "x"}, "type": "tool_call"}]},
    ]
    rows = read("a.json", json.dumps([tool_row("f", **it) for it in spellings]))
    assert rows == [rows[0]] * len(spellings)


def test_each_vendors_tool_use(read):
    own, schema, call = tool_row("f"), tool_row("f")["tools"][0]["function"], {"f": "x"}
    own["messages"].append({"role": "tool", "content": '{"y": 1}'})
    named, known = {"name": "f"}, "call00001"
    anthropic = (
        {"tools": [named | {"input_schema": schema["parameters"]}]},
        {"type": "tool_use", "id": known, "input": call} | named,
        {"type": "tool_result", "tool_use_id": known, "content": '{"y": 1}'},
    )
    spec = named | {"inputSchema": {"json": schema["parameters"]}}
    bedrock = (
        {"toolConfig": {"tools": [{"toolSpec": spec}]}},
        {"toolUse": named | {"toolUseId": known, "input": call}},
        {"toolResult": {"toolUseId": known, "content": [{"json": {"y": 1}}]}},
    )
    gemini = (
        {"tools": [{"functionDeclarations": [schema]}]},
        {"functionCall": named | {"args": call}},
        {"functionResponse": named | {"response": {"y": 1}}},
    )
    rows = [
        tools
        | {"messages": [CHAT[1], CHAT[2] | {"content": [asked]}, CHAT[3] | {"content": [got]}]}
        for tools, asked, got in (anthropic, bedrock, gemini)
    ]
    assert read("a.jsonl", lines(*rows)) == read("b.jsonl", lines(own)) * 3


def test_the_nulls_that_parquet_pads_schemas_with_are_dropped_and_jsons_own_stay(read):
    rows = [tool_row("f"), tool_row("g")]
    assert read("a.parquet", as_parquet(rows)) == read("a.json", json.dumps(rows))
    (row,) = read("null.json", json.dumps(tool_row("f", arguments={"f": None})))
    assert row["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"f": None}
