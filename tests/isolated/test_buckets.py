"""Exports to a real S3 server."""

import time

import fsspec
import pytest

from skerry.common.config import destinations
from skerry.common.errors import SkerryError


def export(out):
    with destinations.staged(out) as folder:
        (folder / "part").mkdir()
        for name in ("skerry.json", "model.safetensors", "part/weights"):
            (folder / name).write_text(name)


def test_a_mistyped_bucket_is_not_created(s3):
    for write in (destinations.require_usable, export):
        with pytest.raises(SkerryError, match="bucket does not exist"):
            write("s3://bukket/model")
    assert fsspec.filesystem("s3", skip_instance_cache=True).ls("") == ["bucket"]


def test_an_empty_folder_is_taken_and_one_with_other_files_is_not(s3):
    system = fsspec.filesystem("s3")
    system.call_s3("put_object", Bucket="bucket", Key=s3.removeprefix("s3://bucket/") + "/")
    destinations.require_usable(s3), destinations.require_usable(f"{s3}/")
    system.pipe_file(f"{s3}/notes.txt", b"mine")
    with pytest.raises(SkerryError, match="not an earlier export"):
        destinations.require_usable(s3)


def test_an_upload_that_was_cut_off_is_no_export_and_may_be_repeated(s3, monkeypatch):
    began = time.time()
    with monkeypatch.context() as patch, pytest.raises(SkerryError, match="The export is in"):
        patch.setattr(fsspec.core.url_to_fs(s3, use_listings_cache=False)[0], "rm_file", None)
        export(s3)
    assert not destinations.is_exported(s3, began)
    export(s3)
    assert destinations.is_exported(s3, began) and not destinations.is_exported(s3, began + 600)
