"""Every source and shape of data gives the same rows."""

import csv
import gzip
import io
import json
import shutil
import sys

import datasets
import fsspec
import pyarrow
import pyarrow.parquet
import pytest
import transformers
import yaml
import zstandard

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import load_recipe
from skerry.common.errors import SkerryError
from skerry.learner.artifacts import base
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data import readers
from skerry.learner.tasks.language.task import LanguageTask
from testbed import tiny
from testbed.harness import SKERRY, call, refusal
from tests.support import ROOT

ROWS = [{"prompt": f'Zoë asks,\n"{n};"', "completion": f"答 {n}"} for n in range(4)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def inputs(tmp_path, model):
    def make(path, **data):
        recipe = {"model": {"name": str(model)}, "data": {"path": str(path), **data}}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return LanguageTask(
            RunInputs(new_run("fleet", load_recipe(tmp_path / "recipe.yaml")), None, None, False)
        )

    return make


@pytest.fixture
def read(inputs, tmp_path):
    def read(path, content=None, **data):
        if content is not None:
            (tmp_path / path).write_bytes(content.encode() if isinstance(content, str) else content)
        cache = inputs(path, **data).all_rows().cache
        return [cache[index] for index in range(len(cache))]

    return read


def as_csv(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def as_parquet(rows=ROWS):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


FILES = {
    "a.jsonl": JSONL,
    "windows.JSONL": ("\n" + JSONL + "\n").replace("}\n", "}\r\n").encode("utf-8-sig"),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "lines.json": JSONL.rstrip(),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pasted.jsonl": f"```json\n// My rows, all four of them\n{JSONL}```",
    "no-suffix": JSONL,
    "a.csv": as_csv(),
    "excel.csv": ("sep=;\nMy rows;\n" + as_csv(";", (" Prompt", "COMPLETION ")) + ";\n").encode(
        "utf-8-sig"
    ),
    "a.tsv": as_csv("\t"),
    "a.parquet": as_parquet(),
    "a.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "a.parquet.gz": gzip.compress(as_parquet(), mtime=0),
    "a.csv.zst": zstandard.compress(as_csv().encode()),
    "frames.jsonl.zst": b"".join(zstandard.compress(it.encode()) for it in JSONL.splitlines(True)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_in_any_format(read, name, monkeypatch):
    monkeypatch.setattr(readers, "_READ_CHARACTERS", 7)
    assert read(name, FILES[name]) == ROWS


def test_folders_and_globs(read, tmp_path):
    folder = tmp_path / "my [data]"
    (folder / "more").mkdir(parents=True)
    tiny.write_jsonl(folder / "a.jsonl", ROWS[:1])
    (folder / "more/b.parquet").write_bytes(as_parquet(ROWS[1:]))
    for junk in ("README.md", "._a.jsonl", "dataset_info.json", "photo.png"):
        (folder / junk).write_text("junk")
    assert read("my [data]") == ROWS
    assert read("my*/a.*") == ROWS[:1]
    with pytest.raises(SkerryError, match="No file matches"):
        read("*.nothing")


def test_a_folder_with_splits_does_not_train_on_its_test_rows(inputs, read, tmp_path):
    splits = {"train": ROWS[:3], "test": ROWS[3:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(tmp_path / "saved")
    assert read("saved") == read("saved/train") == ROWS[:3]
    assert inputs("saved", eval_split="test").held_out_rows().cache[0] == ROWS[3]
    with pytest.raises(SkerryError, match="no files of the split 'dev'"):
        read("saved", split="dev")


def test_a_hub_data_set(read, tmp_path, monkeypatch):
    """The Hub is out of reach, so the real loader reads a folder in the repository's place."""
    (tmp_path / "repository").mkdir()
    tiny.write_jsonl(tmp_path / "repository/train.jsonl", ROWS)
    real, calls = datasets.load_dataset, []

    def load_dataset(name, subset, split, revision):
        calls.append((name, subset, split, revision))
        return real(str(tmp_path / "repository"), split=split, cache_dir=tmp_path / "hf")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("org/sums", subset="main", split="train[:3]", revision="v1") == ROWS[:3]
    assert calls == [("org/sums", "main", "train[:3]", "v1")]


def test_a_bucket_is_copied_once_and_then_works_offline(read, monkeypatch):
    bucket = fsspec.filesystem("memory")
    bucket.pipe({"/b/part-0.jsonl": JSONL.encode(), "/b/part-1.parquet": as_parquet()})
    assert read("memory://b/part-0.jsonl") == read("memory://b/*.parquet") == ROWS
    assert read("memory://b") == ROWS * 2

    def offline(*_arguments, **_options):
        raise ConnectionError("no route")

    monkeypatch.setattr(type(bucket), "info", offline)
    monkeypatch.setattr(type(bucket), "ls", offline)
    assert read("memory://b") == ROWS * 2
    with pytest.raises(SkerryError, match=r"Cannot read memory://other.jsonl: .*no route"):
        read("memory://other.jsonl")


def test_plain_text_is_cut_into_rows_and_none_of_it_is_lost(inputs, tmp_path):
    text = "A short line.\n\n" * 20 + "word " * 100 + "\n" + "é" * 200
    (tmp_path / "book.txt").write_bytes(text.replace("\n", "\r\n").encode())
    found = inputs("book.txt", max_length=64)
    examples = [found.all_rows()[index] for index in range(len(found.all_rows()))]
    assert all(example.full_length <= 64 for example in examples)
    ids = [token for example in examples for token in example.input_ids]
    assert found.tokenizer.decode(ids) == text + "<|im_end|>"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"prompt": "cut\n' + JSONL, "a.jsonl, line 5: this is not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "a"\n' + JSONL, "line 5: this is not valid JSON"),
        ("a.jsonl", JSONL + '\n{"question": 1}', "line 6: this row's columns are question"),
        ("a.jsonl", JSONL + "7", "line 5: a row must be an object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: this row has half of a character"),
        ("a.jsonl", '{"text": ' + "[" * 10**5, "nested too deeply"),
        ("a.jsonl", '{"text": "a",}', "line 1: this is not valid JSON: (Expecting|Illegal)"),
        ("a.jsonl", '{"messages": [{"role": "user", "msg": "a"}]}', "user turn has no content"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", json.dumps(ROWS, indent=1)[:-2], "the file ends too soon"),
        (
            "a.json",
            json.dumps([*ROWS, {"messages": [{"role": "ox"}]}], indent=1),
            "line 18: a turn's role",
        ),
        ("a.csv", as_csv() + "a,b,c\n", "line 10: this row has 3 cells"),
        ("a.csv", as_csv() + '"a,b\n', "line 10: a quotation mark"),
        ("a.csv", "text\nfine\nZoë\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.parquet", as_parquet()[:-9], "not a whole parquet file"),
        ("a.parquet", as_parquet([{"text": ["x"]}]), "a.parquet, row 1: text must be text"),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-9], "cut short"),
        ("a.jsonl.zst", FILES["frames.jsonl.zst"][:-9], "cut short"),
        ("a.xlsx", b"PK\x03\x04", "not in a format"),
    ],
    ids=lambda value: ascii(value[:30]) if isinstance(value, str) else "bytes",
)
def test_a_bad_row_is_named_by_file_and_line(read, name, content, message):
    with pytest.raises(SkerryError, match=message):
        read(name, content)


def test_a_stated_encoding_and_a_row_past_the_limit(read, monkeypatch):
    assert read("a.csv", "text\nZoë\n".encode("cp1252"), encoding="cp1252") == [{"text": "Zoë"}]
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 10**6)
    with pytest.raises(SkerryError, match="line 1: a row may have at most"):
        read("big.jsonl", json.dumps({"text": "x" * 10**7}))


CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Add\n1 2"},
    {"role": "assistant", "content": "3"},
]
SPEAKERS = {"user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "id": 7, "prompt": "ignored"},
        {"messages": json.dumps(CHAT)},
        {"messages": [it | {"content": [{"type": "text", "text": it["content"]}]} for it in CHAT]},
        {
            "system": "Be brief.",
            "tools": "[]",
            "conversations": [
                {"from": SPEAKERS[it["role"]], "value": it["content"]} for it in CHAT[1:]
            ],
        },
        {
            "system": "Be brief.",
            "history": [["Hi", "Hello"]],
            "instruction": "Add",
            "input": "1 2",
            "output": 3,
        },
    ],
)
def test_each_shape_gives_the_same_conversation(read, row):
    assert read("a.jsonl", json.dumps(row)) == [{"messages": CHAT}]


def test_the_answers_in_a_prompt_are_context(read):
    (row,) = read("a.jsonl", json.dumps({"prompt": CHAT[:4], "completion": CHAT[4:]}))
    assert [turn.get("weight") for turn in row["messages"]] == [0, 0, 0, 0, None]


def test_named_columns_win(read):
    row = json.dumps({"q": "a", "chosen": "b", "rejected": "c", "text": "other", "prompt": "other"})
    columns = {"prompt": "q", "completion": "chosen"}
    assert read("a.jsonl", row, columns=columns) == [{"prompt": "a", "completion": "b"}]
    with pytest.raises(SkerryError, match=r"data\.columns asks for q and answer"):
        read("a.jsonl", '{"q": "a"}', columns={"prompt": "q", "completion": "answer"})


def tool_row(name, **turn):
    schema = {
        "name": name,
        "parameters": {"type": "object", "properties": {name: {"type": "string"}}},
    }
    call = {"function": {"name": name, "arguments": turn.pop("arguments", {name: "x"})}}
    answer = {"role": "assistant", "tool_calls": [call], **turn}
    return {"messages": [CHAT[1], answer], "tools": [{"type": "function", "function": schema}]}


@pytest.mark.process
def test_tool_calls_are_alike_however_they_are_spelled(read):
    spellings = [
        {},
        {"content": None},
        {"content": ""},
        {"content": []},
        {"arguments": '{"f": "x"}'},
    ]
    rows = read("a.json", json.dumps([tool_row("f", **it) for it in spellings]))
    assert rows == [rows[0]] * 5


@pytest.mark.process
def test_the_nulls_that_parquet_pads_schemas_with_are_dropped_and_jsons_own_stay(read):
    rows = [tool_row("f"), tool_row("g")]
    assert read("a.parquet", as_parquet(rows)) == read("a.json", json.dumps(rows))
    (row,) = read("null.json", json.dumps(tool_row("f", arguments={"f": None})))
    assert row["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"f": None}


@pytest.mark.parametrize(
    "column", [{"chosen": "a", "rejected": "b"}, {"label": False}, {"kto_tag": True}]
)
def test_preference_rows_are_refused_by_name(read, column):
    with pytest.raises(SkerryError, match=f"the column {next(iter(column))} marks preference data"):
        read("a.jsonl", json.dumps({"messages": CHAT, **column}))


def test_a_split_is_held_out_where_none_is_given(inputs, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": f"row {n}"} for n in range(100)])
    found = inputs("a.jsonl")
    parts = [
        {tuple(rows[index].input_ids) for index in range(len(rows))}
        for rows in (found.training_rows(), found.held_out_rows())
    ]
    assert [len(parts[0]), len(parts[1]), len(parts[0] | parts[1])] == [95, 5, 100]
    assert inputs("a.jsonl", holdout_rows=0).held_out_rows() is None


@pytest.mark.process
def test_check_shows_targets_and_drops_without_weights(inputs, tmp_path, model):
    bare = tmp_path / "bare"
    bare.mkdir()
    for file in model.iterdir():
        if file.suffix != ".safetensors":
            (bare / file.name).write_bytes(file.read_bytes())
    rows = [{"prompt": "x" * 99, "completion": "y"}, {"prompt": "[red]\x1b", "completion": "[b]"}]
    tiny.write_jsonl(tmp_path / "a.jsonl", [*rows, {"prompt": "a", "completion": " "}])
    inputs("a.jsonl", max_length=50)
    command = [*SKERRY, "check", tmp_path / "recipe.yaml", f"--set=model.name={bare}"]
    shown = call(*command)
    assert (
        "[red]\\x1b<|im_end|>" in shown
        and "⟦[b]<|im_end|>⟧" in shown
        and "a.jsonl, line 3" in shown
    )
    report = json.loads(call(*command, "--json", "--examples=5"))
    assert (report["rows"], report["usable"], len(report["examples"])) == (3, 1, 1)
    assert report["dropped"] == {"no target within data.max_length": 1, "no answer": 1}
    assert "Every row is dropped" in refusal(*command, "--set=data.max_length=5")
    with pytest.raises(SkerryError, match=r"Every row is dropped.*2 with no target"):
        inputs("a.jsonl", max_length=5).training_rows().require_targets()


def test_prefetch_leaves_nothing_for_a_learner_to_fetch(cluster, model, tmp_path):
    cluster.start(**tiny.sections(tmp_path, model))
    assert "64 training rows and 32 held-out" in call(*SKERRY, "prefetch", "--join", cluster.join)
    assert len(list((tmp_path / "cache/rows").glob("*/shapes.json"))) == 2


def test_a_prefetched_model_loads_without_a_question_to_the_hub(model, tmp_path, monkeypatch):
    """A folder in the Hub cache's layout stands in for the download."""
    folder = shutil.copytree(model, tmp_path / "hub/models--org--tiny/snapshots" / ("a" * 40))
    with monkeypatch.context() as patch:
        patch.setattr("transformers.utils.cached_file", lambda *_, **__: folder / "config.json")
        patch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
        assert base.prefetch("org/tiny", None, weights=True) == folder
    for revision in (None, "a" * 40):
        found = base.Base.find("org/tiny", revision, trust_remote_code=False)
        assert found.is_prefetched and found.revision == "a" * 40
    assert found.load(transformers.AutoConfig, cache_dir=tmp_path / "hub").model_type == "llama"


GROWTH = """
import sys, tracemalloc
from pathlib import Path
from skerry.common.config.recipe import Data
from skerry.learner.data.row_cache import RowCache
for path in sys.argv[1:]:
    tracemalloc.start()
    RowCache([(Path(path), path)], Data(path=path), None)[0]
    print(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
"""


@pytest.mark.process
def test_memory_does_not_grow_with_the_rows(tmp_path):
    for name, count in (("small.json", 4_000), ("large.json", 40_000)):
        (tmp_path / name).write_text(json.dumps([{"text": "x" * 1000}] * count))
    printed = call(sys.executable, "-c", GROWTH, tmp_path / "small.json", tmp_path / "large.json")
    small, large = map(int, printed.split())
    assert large < 1.1 * small


PUBLIC = ROOT.parent / "shared/data/chat"


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs LLaMA-Factory's demo files")
@pytest.mark.parametrize("template", ["auto", "qwen3", "qwen2_5", "gptoss", "gemma3"])
def test_llama_factorys_demo_files(inputs, template):
    choice = "auto" if template == "auto" else str(tiny.stock_template(template))

    def answers(name):
        found = inputs(PUBLIC / name, chat_template=choice)
        object.__setattr__(found.encoder, "max_length", 10**6)
        rows = found.all_rows()
        return [tiny.targets(found.tokenizer, rows[index]) for index in range(len(rows))]

    alpaca = json.loads((PUBLIC / "alpaca_en_demo.json").read_text())
    for row, spans in zip(alpaca, answers("alpaca_en_demo.json"), strict=True):
        assert len(spans) == 1 and row["output"].strip() in spans[0]
    glaive = json.loads((PUBLIC / "glaive_toolcall_en_demo.json").read_text())
    for row, spans in zip(glaive, answers("glaive_toolcall_en_demo.json"), strict=True):
        turns = [it for it in row["conversations"] if it["from"] in ("gpt", "function_call")]
        for turn, span in zip(turns, spans, strict=True):
            said = (
                turn["value"].strip()
                if turn["from"] == "gpt"
                else json.loads(turn["value"])["name"]
            )
            assert said in span
    lines = (PUBLIC / "reason_tool_use_demo_50.jsonl").read_text().splitlines()
    for line, spans in zip(lines, answers("reason_tool_use_demo_50.jsonl"), strict=True):
        turns = [it for it in json.loads(line)["messages"] if it["role"] == "assistant"]
        assert len(spans) == len(turns) and turns[-1]["content"][0]["value"].strip() in spans[-1]
    with pytest.raises(SkerryError, match="line 2: the column label marks preference data"):
        answers("kto_en_demo.json")
