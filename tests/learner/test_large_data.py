"""Many rows are read on all cores and checked by a sample, and a long start says what it does."""

import json
import logging
import shutil
import sys

import pytest

from skerry.common.errors import SkerryError
from skerry.common.process import progress
from skerry.common.tensors import thread_pool
from skerry.learner.data import row_cache
from skerry.learner.tasks.language import survey
from testbed import tiny
from testbed.harness import is_gone, wait_for

ROWS = tiny.sums(300)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(row_cache, "_BATCH_ROWS", 7)
    monkeypatch.setattr(thread_pool, "usable", lambda: 2)


def test_workers_read_what_one_process_does(inputs, read, tmp_path, request):
    rows = [*ROWS, {"id": 5, "messages": [{"role": "user", "content": "Hi"}]}]
    tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    alone = read("a.jsonl"), inputs("a.jsonl").survey(0).facts
    shutil.rmtree(tmp_path / "cache")
    request.getfixturevalue("small_batches")
    assert (read("a.jsonl"), inputs("a.jsonl").survey(0).facts) == alone
    assert alone[1]["columns"] == {"used": ["prompt", "completion", "messages"], "left": ["id"]}


@pytest.mark.usefixtures("small_batches")
def test_workers_name_the_first_mistake_and_what_only_the_whole_file_shows(read):
    lines = [json.dumps(it) for it in ROWS]
    lines[200], lines[202] = '{"prompt": "no answer"}', "{broken"
    with pytest.raises(SkerryError, match="line 201: this row's columns are prompt"):
        read("a.jsonl", "\n".join(lines))
    splits = (it | {"split": "test" if at > 290 else "train"} for at, it in enumerate(ROWS))
    with pytest.raises(SkerryError, match="rows of several splits"):
        read("b.jsonl", "\n".join(map(json.dumps, splits)))


SLEEPER = """
import time
from skerry.common.process import workers
list(workers.in_order(time.sleep, [0] * 4 + [600] * 4, 2))
"""


def test_workers_die_with_their_parent(cluster):
    """They would keep the cache's lock from the learner's next start."""
    parent = cluster.spawn("parent", [sys.executable, "-c", SLEEPER])
    family = wait_for(lambda: len(parent.family()) == 3 and parent.family())
    wait_for(lambda: all(it.status() == "sleeping" for it in family))
    family[0].kill()
    wait_for(lambda: all(map(is_gone, family)), 10)


def test_a_sample_stands_for_many_rows_unless_all_are_asked_for(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MOST_ROWS", 299)
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 150)
    tiny.write_jsonl(tmp_path / "a.jsonl", ROWS[:200] + [{"prompt": "a", "completion": ""}] * 100)
    sampled, exact = (inputs("a.jsonl").survey(1, every_row).facts for every_row in (False, True))
    assert (exact["tokenized"], exact["dropped"]) == (300, {"no answer": 100})
    assert sampled["tokenized"] == 150 and "estimated from 150 rows" in sampled["notes"][-1]
    assert not any("estimated" in it for it in exact["notes"])
    assert sampled["usable"] + sampled["dropped"]["no answer"] == sampled["rows"] == 300
    assert sampled["tokens"] == pytest.approx(exact["tokens"], rel=0.15)


def test_a_long_read_says_how_far_it_is(read, monkeypatch, caplog):
    def stored(path, line, row, *columns, real=row_cache._stored):
        if line == 11:
            wait_for(lambda: "Reading a.jsonl: 10 rows" in caplog.text, 10)
        return real(path, line, row, *columns)

    monkeypatch.setattr(progress, "FIRST_SECONDS", 0.01)
    monkeypatch.setattr(progress, "EVERY_SECONDS", 0.01)
    monkeypatch.setattr(row_cache, "_BATCH_ROWS", 10)
    monkeypatch.setattr(row_cache, "_BATCH_SECONDS", 60)
    monkeypatch.setattr(row_cache, "_stored", stored)
    monkeypatch.setattr(logging.getLogger("skerry"), "propagate", True)
    with caplog.at_level(logging.INFO, "skerry"):
        assert len(read("a.jsonl", "\n".join(map(json.dumps, ROWS[:20])))) == 20
