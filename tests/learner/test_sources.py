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
import zstandard
from typer.testing import CliRunner

from skerry.cli.main import app
from skerry.common.config import readers
from skerry.common.errors import SkerryError
from skerry.learner.artifacts import base
from testbed import tiny
from testbed.harness import SKERRY, call
from tests.support import ROOT, only

ROWS = [{"prompt": f'Zoë asks,\n"{n};"', "completion": f"答 {n}"} for n in range(4)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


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
    "editor.txt": JSONL,
    "excel.txt": as_csv("\t").encode("utf-16"),
    "splits.json": json.dumps({"test": [{"prompt": "a", "completion": "b"}], "train": ROWS}),
    "topics.json": json.dumps({"sums": ROWS[:1], "words": ROWS[1:]}),
    "pandas.json": json.dumps({key: dict(enumerate(it[key] for it in ROWS)) for key in ROWS[0]}),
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


@pytest.mark.parametrize(
    ("trained", "skipped"),
    [
        (["rows.jsonl"], ["CHANGELOG.txt", "NOTES.md", "requirements-dev.txt", "more.xlsx"]),
        (["rows.jsonl"], ["test.jsonl", "validation/a.jsonl"]),
        (["a_train_v2.jsonl"], ["a_test_v2.jsonl"]),
        (["train-00000-of-00001.jsonl"], ["extra.jsonl", "test-00000-of-00001.jsonl"]),
        (["ferry.jsonl", "model_train_kits.jsonl", "road_test_tips.jsonl"], []),
        (["history.txt", "notes.txt"], ["README.md"]),
    ],
)
def test_each_file_of_a_folder_is_read_or_named(inputs, tmp_path, trained, skipped):
    for name in trained + skipped:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(JSONL)
    report = inputs("data").survey(0).facts
    assert report["files"]["read"] == trained and set(report["files"]["skipped"]) == set(skipped)
    assert all(name in "".join(report["notes"]) for name in skipped)


def test_linked_folders_are_read_once(read, tmp_path):
    for name in ("data", "disk"):
        (tmp_path / name).mkdir()
    tiny.write_jsonl(tmp_path / "data/a.jsonl", ROWS[:1])
    tiny.write_jsonl(tmp_path / "disk/b.jsonl", ROWS[1:])
    for link, target in (("data/linked", "disk"), ("data/twice", "disk"), ("disk/loop", "data")):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert read("data") == ROWS


def test_held_out_rows_are_kept_out_or_counted(inputs, read, tmp_path):
    (tmp_path / "data").mkdir()
    tiny.write_jsonl(tmp_path / "data/a.jsonl", ROWS[:3])
    tiny.write_jsonl(tmp_path / "data/mine.jsonl", ROWS[2:])
    for path in ("data", "data/*"):
        assert read(path, eval_path="data/mine.jsonl") == ROWS[:3]
    (note,) = inputs("data", eval_path="data/mine.jsonl").notes()[:1]
    assert note.startswith("1 of the 2 held-out rows are also training rows")
    tiny.write_jsonl(tmp_path / "twice.jsonl", ROWS * 10)
    assert "2 of the 2 held-out" in inputs("twice.jsonl").notes()[0]
    (tmp_path / "a.json").write_text(json.dumps({"dev": ROWS[3:], "train": ROWS[:3]}))
    assert inputs("a.json", eval_split="dev").held_out_rows().cache[0] == ROWS[3]
    with pytest.raises(SkerryError, match="has no other split"):
        inputs("twice.jsonl", eval_split="test").held_out_rows()


def test_quotes_in_cells_that_were_joined_with_tabs(read):
    text = 'prompt\tcompletion\nSay "hi\t"Hi" it is.\n"Next\tFine.\n'
    assert [list(it.values()) for it in read("a.tsv", text)] == [
        ['Say "hi', '"Hi" it is.'],
        ['"Next', "Fine."],
    ]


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
    examples = [
        only(found.data.all_rows())[index] for index in range(len(only(found.data.all_rows())))
    ]
    assert all(example.full_length <= 64 for example in examples)
    ids = [token for example in examples for token in example.input_ids]
    assert found.data.tokenizer.decode(ids) == text + "<|im_end|>"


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
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.json", json.dumps({"test": ROWS, "dev": ROWS}), "holds test, dev, and not train"),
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
    command = ["check", str(tmp_path / "recipe.yaml"), f"--set=model.name={bare}"]

    def check_in_process(*flags):
        return CliRunner().invoke(app, [*command, *flags], env={"COLUMNS": "200"})

    shown = call(*SKERRY, *command)
    assert (
        "[red]\\x1b<|im_end|>" in shown
        and "⟦[b]<|im_end|>⟧" in shown
        and "a.jsonl, line 3" in shown
    )
    assert "On one learner: a total batch of 8 rows" in shown
    fleet = check_in_process("--learners=8", "--set=train.batch_size=1", "--set=train.epochs=80")
    assert "8 learners leave too few steps" in fleet.stdout
    report = json.loads(check_in_process("--json", "--examples=5").stdout)
    assert (report["rows"], report["usable"], len(report["examples"])) == (3, 1, 1)
    assert report["dropped"] == {"no target within data.max_length": 1, "no answer": 1}
    assert "Every row is dropped" in str(check_in_process("--set=data.max_length=5").exception)
    with pytest.raises(SkerryError, match=r"Every row is dropped.*2 with no target"):
        inputs("a.jsonl", max_length=5).training_rows().require_targets()


@pytest.mark.long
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
from skerry.common.config.recipe_sections import Data
from skerry.learner.data.row_cache import RowCache
path = sys.argv[1]
tracemalloc.start()
RowCache([(Path(path), path)], Data(path=path), None)[0]
print(tracemalloc.get_traced_memory()[1])
"""


@pytest.mark.process
@pytest.mark.long
def test_memory_does_not_grow_with_the_rows(tmp_path):
    """The batches that are in flight take up to 15 MB, whatever the file's size."""
    (path := tmp_path / "large.json").write_text(json.dumps([{"text": "x" * 1000}] * 200_000))
    assert int(call(sys.executable, "-c", GROWTH, path)) < path.stat().st_size / 10


PUBLIC = ROOT.parent / "shared/data/chat"


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs LLaMA-Factory's demo files")
@pytest.mark.parametrize("template", ["auto", "qwen3", "qwen2_5", "gptoss", "gemma3"])
def test_llama_factorys_demo_files(inputs, template):
    choice = "auto" if template == "auto" else str(tiny.stock_template(template))

    def answers(name):
        found = inputs(PUBLIC / name, chat_template=choice)
        object.__setattr__(found.data.encoder, "max_length", 10**6)
        rows = only(found.data.all_rows())
        return [tiny.targets(found.data.tokenizer, rows[index]) for index in range(len(rows))]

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
        calls = [sum(part["type"] == "tool_call" for part in turn["content"]) for turn in turns]
        # gpt-oss's template shows one call in a turn, so each call gets a turn of its own.
        shown = [max(1, count) if template == "gptoss" else 1 for count in calls]
        assert len(spans) == sum(shown)
        assert turns[-1]["content"][0]["value"].strip() in spans[-shown[-1]]
    with pytest.raises(SkerryError, match="line 2: the column label marks preference data"):
        answers("kto_en_demo.json")
