import dataclasses
import runpy
from pathlib import Path

import pytest

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import load_recipe, recipe_from
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from tests.support import ROOT

MINIMAL = "model: {name: org/model}\ndata: {path: train.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, *overrides, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def test_paths_are_relative_to_the_recipe_and_hub_ids_stay(load, tmp_path):
    recipe = load()
    assert (recipe.model.name, recipe.data.path) == ("org/model", str(tmp_path / "train.jsonl"))


def test_overrides_are_typed_and_their_paths_start_at_the_working_directory(load):
    recipe = load(MINIMAL, "train.lr=1e-3", "train.max_tokens=2e9", "data.path=a: #b.jsonl")
    assert (recipe.peak_lr, recipe.train.max_tokens) == (1e-3, 2 * 10**9)
    assert recipe.data.path == str(Path.cwd() / "a: #b.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_is_the_same(load, encoding):
    assert load(MINIMAL.replace("\n", "\r\n") + "train:\r\n", encoding=encoding) == load()


def test_a_recipe_pasted_from_a_web_page_is_the_same(load):
    assert load("```yaml\nmodel:\n\tname:\xa0org/model\ndata: {path: train.jsonl}\n```") == load()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "sync: {intervall: 3}", "Did you mean sync.interval_steps"),
        (MINIMAL + "trian: {lr: 1}", r"trian is not a recipe key. Did you mean train\?"),
        (MINIMAL + "batch_size: 3", "Did you mean train.batch_size"),
        (MINIMAL + "sync: {codec: int5}", "sync.codec cannot be 'int5'.*'int4'"),
        (MINIMAL + "train: {lr: -1}", "train.lr cannot be -1"),
        (MINIMAL + "train: {lr: .nan}", "train.lr cannot be nan"),
        (MINIMAL + "train: {batch_size: yes}", "train.batch_size cannot be True"),
        (MINIMAL + "data: {path: x}", "line 3: data is set twice"),
        (MINIMAL + "train: lr: 1", "line 3"),
        ("model: org/model\ndata: {path: x}", "model is a section"),
        ("model: {name: m}", "data.path is required"),
        ("task: custom", "needs train.max_tokens"),
        ("", "must hold keys"),
        pytest.param("#" * 2**21, "too large", id="huge"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(SkerryError, match=message):
        load(text)


def test_a_missing_file_is_named(load):
    with pytest.raises(SkerryError, match=r"train\.jsonl: No such file"):
        new_run("fleet", load())


def test_a_resume_may_move_the_data_and_may_not_change_it(load, tmp_path):
    for name, text in (("train.jsonl", "a"), ("moved.jsonl", "a"), ("other.jsonl", "b")):
        (tmp_path / name).write_text(text)
    run = new_run("fleet", load())
    run.require_fit(new_run("fleet", load(MINIMAL, "data.path=moved.jsonl", "train.epochs=3")))
    with pytest.raises(SkerryError, match=r"content of data\.path"):
        run.require_fit(new_run("fleet", load(MINIMAL, "data.path=other.jsonl")))
    with pytest.raises(SkerryError, match=r"tuning\.rank was 16, and is now 8"):
        run.require_fit(new_run("fleet", load(MINIMAL, "tuning.rank=8")))


def test_a_run_in_format_1_keeps_its_defaults_and_its_terms(load, tmp_path):
    (tmp_path / "train.jsonl").write_text("a")
    old = "data.packing=false train.gradient_checkpointing=false outer.merge=mean sync.codec=int4"
    old += " sync.auto_bytes_per_second=1000000 sync.fragments=4 sync.max_staleness=32"
    then = load(MINIMAL, *old.split())
    (directory := RunDir(tmp_path)).write(dataclasses.replace(new_run("fleet", then), format=1))
    resumed = directory.continuation(new_run("fleet", load()))
    assert resumed == directory.read() and resumed.terms == directory.read().terms
    asked = directory.continuation(new_run("fleet", load(MINIMAL, "data.packing=true")))
    assert asked.recipe.data.packing is True
    directory.write(new_run("fleet", load(MINIMAL, "data.packing=false")))
    assert directory.continuation(new_run("fleet", load())).recipe.data.packing == "auto"


@pytest.mark.parametrize(
    ("change", "restarts"),
    [
        ("dpo.beta=0.5", True),
        ("eval.prompts=[Why]", True),
        ("data.packing=false", True),
        ("train.lr=0.1", True),
        ("train.epochs=9", False),
        ("sync.lease_seconds=5", False),
        ("outer.momentum=0.5", False),
        ("data.path=moved.jsonl", False),
    ],
)
def test_learners_start_again_after_a_change_that_is_not_harmless(load, tmp_path, change, restarts):
    for name in ("train.jsonl", "moved.jsonl"):
        (tmp_path / name).write_text("a")
    begun = new_run("fleet", load(MINIMAL, "task=dpo"))
    changed = begun.continued_as(again := new_run("fleet", load(MINIMAL, "task=dpo", change)))
    assert (changed.terms != begun.terms) == restarts
    assert changed.continued_as(again).terms == changed.terms


def test_a_script_and_its_arguments_are_among_the_terms(load, tmp_path):
    def run(code, *flags):
        (tmp_path / "train.py").write_text(code)
        return new_run(
            "fleet", load("{task: custom, script: train.py, train: {epochs: 1}}", *flags)
        )

    begun = run("pass")
    others = run("pass"), run("print()"), run("pass", "script_args=[--fast]")
    assert [begun.continued_as(it).terms == begun.terms for it in others] == [True, False, False]


def test_the_examples_load():
    assert [load_recipe(path) for path in (ROOT / "examples").glob("*.yaml")]


def test_the_reference_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/generate_recipe.py"))["page"]()
    assert page == (ROOT / "docs/recipe.md").read_text(), "run `make generate`"


@pytest.mark.parametrize("merged", ["[{0}]", "{{<<: [{0}]}}"])
def test_aliases_that_expand_without_end_are_refused(load, merged):
    levels = (f"a{n + 1}: &a{n + 1} " + merged.format(f"*a{n}, " * 9) for n in range(12))
    with pytest.raises(SkerryError, match="aliases expand"):
        load("a0: &a0 {b: c}\n" + "\n".join(levels))


@pytest.mark.parametrize(
    ("foreign", "ours"),
    [
        ({"learning_rate": 1e-4}, "train.lr"),
        ({"train": {"num_train_epochs": 2}}, "train.epochs"),
        ({"lora_r": 8}, "tuning.rank"),
        ({"sequence_len": 512}, "data.max_length"),
        ({"logging_steps": 1}, "leave it out"),
    ],
)
def test_a_key_of_axolotl_or_trl_gets_its_hint(foreign, ours):
    with pytest.raises(SkerryError, match=ours):
        recipe_from({"model": {"name": "a/b"}, "data": {"path": "c/d"}} | foreign)
