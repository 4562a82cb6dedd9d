"""Pictures and captions as people keep them."""

import json
import unicodedata

import fsspec
import numpy as np
import pytest
from PIL import Image

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data import images
from skerry.learner.data.image_index import ImageIndex, ImageRow
from skerry.learner.data.images import Buckets, Size
from testbed import tiny_pipelines

CAPTIONS = {"café.PNG": "a red, round thing", "more/b.jpeg": "blue"}
BUCKETS = Buckets(32, 8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set/more").mkdir(parents=True)
    for name, colour in zip(CAPTIONS, ("red", "blue"), strict=True):
        Image.new("RGB", (40, 40), colour).save(tmp_path / "set" / name)
    (tmp_path / "set/._café.PNG").write_text("macOS leaves these")
    return tmp_path / "set"


def read(path, **data):
    """Each row's caption, and the channel that is brightest in it."""
    recipe = Recipe(task="diffusion", model={"name": "m"}, data={"path": str(path), **data})
    inputs = RunInputs(new_run("fleet", recipe))
    files = list(zip(inputs.pinned("data"), inputs.files("data"), strict=True))
    items = ImageIndex(files, recipe.data).items
    return [(it.text(), int(images.load(it, BUCKETS)[1].mean((1, 2)).argmax())) for it in items]


EXPECTED = [("a red, round thing", 0), ("blue", 2)]


def test_metadata_as_jsonl_and_as_a_spreadsheet_saves_it(folder):
    rows = ({"file_name": name, "text": text} for name, text in CAPTIONS.items())
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read(folder) == read(folder / "metadata.jsonl") == EXPECTED
    (folder / "metadata.jsonl").unlink()
    name = unicodedata.normalize("NFD", "./Café.png")
    text = f"File name;Caption\r\n{name};a red, round thing\r\nmore\\b.jpeg;blue \r\n"
    (folder / "metadata.csv").write_text(text, "utf-8-sig")
    assert read(folder) == EXPECTED
    (folder / "metadata.csv").write_text("file_name,text\ngone.png,x\n")
    with pytest.raises(SkerryError, match=r"metadata.csv, line 2: there is no picture gone.png"):
        read(folder)


def test_captions_beside_their_pictures_here_and_in_a_bucket(folder, tmp_path):
    (folder / "café.TXT").write_text("a red,\r\nround thing\r\n", "utf-16")
    with pytest.raises(SkerryError, match=r"b\.jpeg has no caption"):
        read(folder)
    assert read(folder, caption="blue") == EXPECTED
    (folder / "more/b.txt").write_text("blue")
    bucket, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    bucket.put(f"{folder}/", url, recursive=True)
    assert read(folder) == read(url) == EXPECTED

    (listing := tmp_path / "urls.txt").write_text(
        f"{url}/café.PNG\t{EXPECTED[0][0]}\n{url}/more/b.jpeg\n"
    )
    assert read(listing) == EXPECTED
    bucket.rm(url, recursive=True)
    assert read(listing) == EXPECTED, "they are cached"
    listing.write_text(f"{url}/gone.png?signature=secret\tx\n")
    with pytest.raises(SkerryError, match=r"Cannot read memory://\S+/gone.png: "):
        read(listing)


def test_a_hub_data_set_carries_its_pictures(folder, monkeypatch):
    import datasets

    columns = {"image": [str(folder / name) for name in CAPTIONS], "text": list(CAPTIONS.values())}
    rows = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    assert read("someone/pictures") == EXPECTED


def test_a_folder_with_splits_gives_its_training_pictures(folder):
    for split in ("train", "test"):
        (folder / split).mkdir()
    (folder / "café.PNG").rename(folder / "train/test tube.png")
    (folder / "more/b.jpeg").rename(folder / "test/train.jpg")
    assert read(folder, caption="") == [("", 0)] and read(folder, caption="", split="test") == [
        ("", 2)
    ]


def load(path, buckets=BUCKETS):
    return images.load(ImageRow(str(path), "", path, ""), buckets)


def test_pictures_look_as_a_viewer_shows_them(tmp_path):
    lying = Image.new("RGB", (80, 40))
    lying.paste("white", (0, 0, 40, 40))
    (exif := lying.getexif())[0x0112] = 6
    lying.save(tmp_path / "phone.JPG", exif=exif)
    size, pixels = load(tmp_path / "phone.JPG")
    assert size == Size(24, 48) and pixels[:, :20].min() > 0.9 and pixels[:, 28:].max() < -0.9

    keyed = Image.new("P", (8, 8))
    keyed.info["transparency"] = 0
    cases = {
        "clear.png": (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), 1),
        "keyed.png": (keyed, 1),
        "grey.png": (Image.new("L", (8, 8), 51), -0.6),
        "deep.png": (Image.fromarray(np.full((8, 8), 51 * 257, np.uint16)), -0.6),
        "print.tif": (Image.new("CMYK", (8, 8), (0, 0, 0, 255)), -1),
    }
    for name, (picture, value) in cases.items():
        picture.save(tmp_path / name)
        pixels = load(tmp_path / name)[1]
        assert pixels.shape == (3, 32, 32) and (pixels - value).abs().max() < 0.01, name


def test_a_broken_file_is_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.png")
    for name, data in {
        "cut.png": (tmp_path / "whole.png").read_bytes()[:900],
        "a.heic": b"",
        "b.mp4": b"x",
    }.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(SkerryError, match=f"{name} cannot be read"):
            load(tmp_path / name, Buckets(32, 8, frames=5))


def test_a_clip_is_cut_to_a_length_that_the_autoencoder_takes(tmp_path):
    clips, buckets = tiny_pipelines.write_clips(tmp_path / "clips", 2), Buckets(32, 8, 17, 4)
    assert [load(clips / f"{it}.MP4", buckets)[1].shape[1] for it in "01"] == [5, 9]
    with pytest.raises(SkerryError, match="this pipeline makes pictures"):
        load(clips / "0.MP4")


def test_repeats_in_a_folders_name_are_noted(folder):
    (folder / "more").rename(folder / "20_kite")
    recipe = Recipe(
        task="diffusion", model={"name": "m"}, data={"path": str(folder), "caption": ""}
    )
    inputs = RunInputs(new_run("fleet", recipe))
    files = list(zip(inputs.pinned("data"), inputs.files("data"), strict=True))
    assert ImageIndex(files, recipe.data).folders_with_repeats() == ["20_kite"]
