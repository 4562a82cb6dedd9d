"""Chats with pictures: their formats, their faults, their loss, and a fleet that learns them."""

import base64
import csv
import io
import json
import re
import shutil

import peft
import pyarrow.parquet
import pytest
import torch
import transformers
import yaml
from PIL import Image
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from skerry.cli.local import generate, results
from skerry.common.config.pinning import local_inputs, new_run, with_inputs_beside
from skerry.common.config.recipe_file import load_recipe
from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from skerry.learner.script import environment
from skerry.learner.tasks.registry import task_for
from skerry.learner.weights import fragments
from testbed import tiny, tiny_vision
from testbed.harness import LEARNER, torchrun, wait_for
from tests.support import ranked

RED = Image.new("RGB", (16, 32), "red")
RED.save(_buffer := io.BytesIO(), "PNG")
BYTES = _buffer.getvalue()
BASE64 = base64.b64encode(BYTES).decode()
PLACE, ASKED = {"type": "image"}, {"type": "text", "text": "Colour?"}
ANSWER = {"role": "assistant", "content": "red"}


def chat(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWER], **columns}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        tiny_vision.without_videos(patch)
        folder = tmp_path_factory.mktemp("vision")
        yield {name: tiny_vision.write_model(folder / name, name) for name in tiny_vision.FAMILIES}


@pytest.fixture
def recipe(tmp_path, models):
    (tmp_path / "data").mkdir()
    RED.save(tmp_path / "data/a é.png")

    def write(rows, family="gemma", data=(), **sections):
        if isinstance(rows, list):
            rows = tiny.write_jsonl(tmp_path / "data/rows.jsonl", rows)
        document = {
            "model": {"name": str(models[family])},
            "data": {"path": str(rows), **dict(data)},
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(document | sections))
        return tmp_path / "recipe.yaml"

    return write


def task_of(recipe):
    recipe = load_recipe(recipe) if not hasattr(recipe, "task") else recipe
    return task_for(RunInputs(new_run("fleet", recipe, with_model=False)))


def same(one, other):
    pixels = (example.seen.per_picture["pixel_values"] for example in (one, other))
    return one == other and torch.equal(*pixels)


def test_every_format_gives_the_same_example(recipe, tmp_path):
    name, url = "a é.png", f"data:image/png;base64,{BASE64}"
    turns = [{"from": "human", "value": "<image>Colour?"}, {"from": "gpt", "value": "red"}]
    rows = [
        chat(PLACE, ASKED, images=[name]),
        chat(PLACE | {"image": name}, ASKED),
        chat(PLACE | {"path": str(tmp_path / "data" / name)}, ASKED),
        chat({"type": "image_url", "image_url": {"url": url, "detail": "low"}}, ASKED),
        chat({"type": "input_image", "image_url": f"file://{tmp_path}/data/{name}"}, ASKED),
        chat(PLACE | {"source": {"type": "base64", "data": BASE64}}, ASKED),
        {"conversations": turns, "image": f".\\{name}"},
        {"question": "Colour?", "answer": "red", "image": BASE64},
    ]
    found = task_of(recipe(rows)).training_rows()
    examples = [found.example(index, None) for index in range(len(rows))]
    row = chat(PLACE | {"text": None}, ASKED) | {"images": [{"bytes": BYTES, "path": None}]}
    row["messages"][1] = ANSWER | {"content": [{"type": "text", "text": "red"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), table := tmp_path / "t.parquet")
    with (sheet := tmp_path / "s.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", "completion", "images"], ["Colour?", "red", [name]]])
    for path in (table, sheet):
        examples.append(
            task_of(recipe(path, data={"pictures": "data"})).training_rows().example(0, None)
        )
    assert [same(examples[0], example) for example in examples] == [True] * 10
    assert tiny.targets(found.encoder.tokenizer, examples[0]) == ["red<end_of_turn>"]


def test_a_picture_is_upright_and_on_white_as_a_viewer_shows_it(recipe, tmp_path):
    upright = Image.new("RGB", (16, 32), "white")
    upright.paste("red", (0, 0, 16, 16))
    (exif := Image.Exif())[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "data/turned.png", exif=exif)
    upright.convert("CMYK").save(tmp_path / "data/print.tif")
    clear = Image.new("RGBA", upright.size)
    clear.paste("red", (0, 0, 16, 16))
    clear.save(tmp_path / "data/clear.png"), upright.save(tmp_path / "data/plain.png")
    names = "plain.png", "turned.png", "print.tif", "clear.png"
    rows = task_of(recipe([chat(PLACE, ASKED, image=name) for name in names])).training_rows()
    assert all(same(rows[0], rows[index]) for index in range(4))


def test_a_bad_picture_drops_its_row_and_is_named(recipe, tmp_path, monkeypatch):
    (tmp_path / "data/cut.png").write_bytes(BYTES[:60])
    Image.new("1", (999, 999)).save(tmp_path / "data/huge.png")
    monkeypatch.setattr("skerry.learner.data.images._MOST_PIXELS", 10**5)
    names = "gone.png", "cut.png", "huge.png", "memory://nowhere/far.png?key=secret"
    rows = [chat(PLACE, ASKED, image=name) for name in (*names, "a é.png")]
    survey = task_of(recipe([*rows, *tiny.sums(3)])).survey(1)
    places = json.dumps(survey.facts["dropped_at"])
    assert all(name.partition("?")[0] in places for name in names) and "secret" not in places
    assert (survey.facts["usable"], survey.facts["pictures"], survey.refusal) == (4, 1, None)
    assert "a é.png (16x32)" in " ".join(map(str, survey.text))
    with pytest.raises(
        SkerryError, match="line 1: its turns have places for 2 pictures, and it names 1"
    ):
        task_of(recipe([chat(PLACE, PLACE, ASKED, image="a é.png")])).training_rows()


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_no_length_cuts_a_picture_or_makes_it_a_target(recipe, family):
    row = {"messages": chat(PLACE, ASKED)["messages"] * 2, "images": ["a é.png"] * 2}
    task = task_of(recipe([row], family, {"train_on": "all"}))
    encoder, (cache,) = task.data.encoder, (rows.cache for rows in task.data.all_rows().values())
    whole, token = encoder.encode(cache[0]), task.model.stock.config().image_token_id
    each, counts = whole.input_ids.count(token) // 2, set()
    for length in range(2, whole.tokens, 3):
        found = type(encoder)(**vars(task.data._encoder(type(encoder))) | {"max_length": length})
        if hasattr(example := found.encode(cache[0]), "labels"):
            assert example.input_ids.count(token) == each * len(example.seen.described)
            assert token not in example.labels
            counts.add(len(example.seen.described))
    assert counts == {1, 2}


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
@pytest.mark.parametrize("also", [[], ["projector", "vision"]])
def test_the_loss_and_gradient_are_the_plain_pass_with_trls_collator(
    recipe, models, tmp_path, family, also
):
    rows = tiny_vision.write_colours(tmp_path / "data", 5)
    rows[1] = {"messages": [{"role": "user", "content": "<image><image>Both?"}, ANSWER]}
    rows[1]["images"] = [rows[0]["images"][0], "a é.png"]
    rows.append({"messages": [{"role": "user", "content": "No picture?"}, ANSWER], "images": []})
    job = ranked.load(recipe(rows, family, tuning={"method": "full", "also": also}))
    examples = [job.dataset.example(index, None) for index in range(6)]
    loss = job.passes.run(examples, 1 / sum(example.targets for example in examples))

    def for_trl(row):
        question, answer = row["messages"]
        pictures = [Image.open(tmp_path / "data" / name) for name in row["images"]]
        question = question | {"content": question["content"].replace("<image>", "")}
        return {"messages": [question, answer], "images": pictures}

    collate = DataCollatorForVisionLanguageModeling(
        transformers.AutoProcessor.from_pretrained(models[family])
    )
    batch, stock = (
        collate(list(map(for_trl, rows))),
        type(job.objective.model).from_pretrained(models[family]),
    )
    for place, example in enumerate(examples):
        assert batch["input_ids"][place, : example.tokens].tolist() == example.input_ids
        batch["labels"][place, : example.tokens] = torch.tensor(example.labels)
    (expected := stock(**batch).loss).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    trained = fragments.trainable(job.objective.model)
    assert any(not re.search("language|text|lm_head", name) for name in trained) == bool(also)
    for name, weight in trained.items():
        if (wanted := stock.get_parameter(name).grad) is not None:
            torch.testing.assert_close(weight.grad, wanted, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_an_adapter_takes_the_projector_alone(recipe, family):
    tuning = {"also": "projector", "targets": "q_proj"}
    job = ranked.load(recipe([chat(PLACE, ASKED, image="a é.png")], family, tuning=tuning))
    outside = [
        name
        for name in fragments.trainable(job.objective.model)
        if not re.search("language|text", name)
    ]
    assert outside and all(
        any(map(name.count, ("merger", "projector", "connector"))) for name in outside
    )


def test_both_sides_of_a_preference_see_the_picture(recipe, models):
    row = {"prompt": chat(PLACE, ASKED)["messages"][:1], "images": ["a é.png"]}
    job = ranked.load(recipe([row | {"chosen": [ANSWER], "rejected": "blue"}], task="dpo"))
    pair = job.dataset.example(0, None)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(models["gemma"])
    processor = transformers.AutoProcessor.from_pretrained(models["gemma"])
    for side, found in zip(pair.sides, job.objective.policy.losses(pair.sides), strict=True):
        (colour,) = tiny.targets(processor.tokenizer, side)
        turns = [chat(PLACE | {"image": RED}, ASKED)["messages"][0], {"role": "assistant"}]
        turns[1]["content"] = [{"type": "text", "text": colour.partition("<")[0]}]
        inputs = processor.apply_chat_template(
            turns, tokenize=True, return_dict=True, return_tensors="pt"
        )
        expected = stock(**inputs, labels=torch.tensor([side.labels])).loss * side.targets
        assert found.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    "task", [{}, {"task": "custom", "script": "s.py", "script_args": "{data}"}]
)
def test_a_copy_of_the_inputs_has_the_pictures_and_no_others(recipe, tmp_path, task):
    (tmp_path / "s.py").touch(), RED.save(tmp_path / "data/private.png")
    rows = tiny_vision.write_colours(tmp_path / "data", 3)
    loaded = load_recipe(recipe(rows, train={"epochs": 1}, **task))
    inputs = local_inputs(loaded)
    assert list(inputs["data"]) == ["rows.jsonl", *(row["images"][0] for row in rows)]
    for role, files in inputs.items():
        for name, path in files.items():
            (copy := tmp_path / "copy" / role / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    moved = with_inputs_beside(
        loaded, {role: [*inputs[role]] for role in inputs}, f"{tmp_path}/copy"
    )
    begun = new_run("fleet", loaded)
    shutil.rmtree(tmp_path / "data")
    begun.require_fit(run := new_run("fleet", moved))
    if task:
        assert environment.command_line(RunInputs(run))[1] == f"{tmp_path}/copy/data/rows.jsonl"
    else:
        assert task_of(moved).training_rows().example(2, None).seen


@pytest.mark.long
def test_a_fleet_far_from_the_pictures_learns_their_colours_through_a_kill(
    recipe, cluster, isolated, models, tmp_path, capsys
):
    """One learner is sharded, and some of its steps give one rank no picture."""
    rows = tiny_vision.write_colours(data := tmp_path / "data", 300)
    rows[::4] = tiny.sums(75)
    train = {"lr": 0.01, "epochs": 2, "total_batch_size": 6}
    recipe(rows, train=train, tuning={"also": "projector"}, sync={"lease_seconds": 10})
    cluster.start("--wait-for=2")
    hidden = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', data
    victim, survivor = (
        cluster.spawn(
            name, [*hidden, *launcher, "--join", cluster.join, "--name", name, "--shard=fsdp"]
        )
        for name, launcher in (("a", LEARNER), ("b", [*torchrun(2), "-m", "skerry.learner"]))
    )
    wait_for(lambda: cluster.state_of("a").get("merged_steps", 0) > 3, 200)
    victim.kill()
    survivor.succeeds()
    status = cluster.status()
    assert status["rows"]["merged"] == 570 and not status["dropped_rows"]
    assert "sharded" in survivor.log.read_text() and list(tmp_path.glob("cache/files/*/pictures"))
    results.export_run(cluster.directory, out := tmp_path / "out")
    base = transformers.AutoModelForImageTextToText.from_pretrained(models["gemma"])
    model, processor = (
        peft.PeftModel.from_pretrained(base, out),
        transformers.AutoProcessor.from_pretrained(out),
    )
    for row in tiny_vision.write_colours(tmp_path / "new", 9, seed=1):
        path, colour = tmp_path / "new" / row["images"][0], row["messages"][1]["content"]
        turns = chat(PLACE | {"image": Image.open(path)}, ASKED)["messages"][:1]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(turns, add_generation_prompt=True, **options)
        new = model.generate(**inputs, max_new_tokens=8, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert processor.decode(new, skip_special_tokens=True) == colour
    capsys.readouterr()
    generate.generate(out, ["Colour?"], generate.Asking(images=[str(path)]))
    assert capsys.readouterr().out == f"{colour}\n"
