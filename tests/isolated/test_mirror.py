"""The mirror, on a real S3 server and in a folder."""

import dataclasses
import itertools
import json
import shutil
import sys

import fsspec
import pytest

from skerry.cli.local import results
from skerry.cli.watch import admin, copies
from skerry.common.config import recipe_file
from skerry.common.config.pinning import new_run
from skerry.common.config.recipe import Recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol import credentials
from skerry.common.protocol.join import load_join
from skerry.syncer import offline
from skerry.syncer.mirror import restore
from skerry.syncer.mirror.remote import Remote
from skerry.syncer.mirror.writer import Mirror
from skerry.syncer.monitoring import metrics
from skerry.syncer.storage import recovery
from skerry.syncer.storage.disk import Disk
from testbed import tiny
from testbed.harness import SKERRY, call, contents, refusal, wait_for
from testbed.sim.disk import Crash
from tests.syncer.test_storage import created, play, summary


def head(folder, url, **more):
    """A run directory with no syncer, whose rounds `play` takes."""
    folder.mkdir()
    (directory := RunDir(folder)).write(
        new_run(
            "fleet", Recipe(task="custom", train={"max_tokens": 1}, mirror={"url": url}, **more)
        )
    )
    (secret := credentials.obtain(directory.credentials_file, None)).write(
        directory.credentials_file
    )
    secret.join("127.0.0.1:1").write(directory.join_file)
    secret.join("127.0.0.1:1", admin=True).write(directory.admin_file)
    return directory, created(Disk(folder))


def restored(url, folder):
    folder.mkdir()
    restore.download(url, folder)
    return summary(recovery.recover(Disk(folder)))


def test_a_head_that_dies_at_any_stage_of_an_upload_leaves_a_whole_mirror(
    s3, tmp_path, monkeypatch
):
    directory, disk = head(tmp_path / "run", s3)
    states, calls = [summary(play(disk, 3))], []
    Mirror(directory.read(), directory).upload()
    for name, method in (("write", Remote.write), ("remove", Remote.remove)):

        def fatal(remote, *path, real=method, **more):
            if not calls.pop():
                if "data" in more:  # As a file system would leave it.
                    real(remote, *path, data=more["data"][:-3])
                raise Crash
            real(remote, *path, **more)

        monkeypatch.setattr(Remote, name, fatal)
    for stage in itertools.count():
        states.append(summary(play(disk, 8 + 5 * stage)))
        calls[:] = [True] * 99 + [False] + [True] * stage
        try:
            Mirror(directory.read(), directory).upload()
            break
        except Crash:
            assert restored(s3, tmp_path / str(stage)) in states
    assert stage > 6 and restored(s3, tmp_path / "last") == states[-1]


def test_it_sends_only_what_is_new_and_stays_bounded(tmp_path, monkeypatch):
    directory, disk = head(tmp_path / "run", f"file://{tmp_path}/mirror")
    mirror, sent, write = Mirror(directory.read(), directory), [], Remote.write
    monkeypatch.setattr(
        Remote, "write", lambda *at, data: sent.append(at[2]) or write(*at, data=data)
    )
    counts = []
    for step in (7, 7, 8, *range(16, 160, 8)):
        play(disk, step), sent.clear(), mirror.upload()
        counts.append((sent.count("pieces"), len(list(tmp_path.glob("mirror/heads/*/*/*")))))
    assert counts[1][0] == 0 and counts[2][0] == 1 and max(it[1] for it in counts) < 24
    assert (tmp_path / "mirror/heads").stat().st_mode & 0o077 == 0


def test_an_old_head_and_another_run_are_refused_and_change_nothing(s3, tmp_path):
    directory, disk = head(tmp_path / "run", s3)
    before, old = summary(play(disk, 5)), Mirror(directory.read(), directory)
    old.upload()
    restore.restore(s3, tmp_path / "new")
    play(disk, 9)
    for attempt in (old.upload, Mirror(directory.read(), directory).require_own):
        with pytest.raises(SkerryError, match="restored elsewhere"):
            attempt()
    with pytest.raises(SkerryError, match="holds another run"):
        Mirror(dataclasses.replace(directory.read(), id="other"), directory).require_own()
    assert restored(s3, tmp_path / "same") == before
    new = RunDir(tmp_path / "new")
    Mirror(new.read(), new).upload()
    assert Remote(s3).heads() == [new.read().head] and restored(s3, tmp_path / "again") == before
    with pytest.raises(SkerryError, match="is not empty"):
        restore.restore(s3, tmp_path / "new")


def test_the_admin_token_is_not_in_the_mirror_and_outlives_a_restore(tmp_path):
    directory, _ = head(tmp_path / "run", url := f"file://{tmp_path}/mirror")
    Mirror(directory.read(), directory).upload()
    token = load_join(directory.admin_file).token
    assert not any(token.encode() in data for data in contents(tmp_path / "mirror").values())
    restore.restore(url, (new := RunDir(tmp_path / "new")).path)
    secret = credentials.obtain(new.credentials_file, None)
    assert secret.is_admin(token) and secret.is_admin(load_join(new.admin_file).token)
    assert not any(map(secret.is_admin, [secret.token, *secret.earlier_admin_digests]))


def test_a_restore_claims_the_mirror_only_once_it_has_a_run_that_starts(tmp_path, monkeypatch):
    (folder := tmp_path / "files").mkdir()
    for name in ("train.py", ".env", *(f"{number:090}" for number in range(300))):
        (folder / name).touch()
    script = {"script": f"{folder}/train.py", "script_files": [str(folder), f"{folder}/.env"]}
    directory, _ = head(tmp_path / "run", url := f"file://{tmp_path}/mirror", **script)
    (old := Mirror(directory.read(), directory)).upload()
    monkeypatch.setattr(recipe_file, "MAX_RECIPE_BYTES", 100)
    with pytest.raises(SkerryError):
        restore.restore(url, tmp_path / "new")
    old.upload()
    monkeypatch.setattr(recipe_file, "MAX_RECIPE_BYTES", 20_000)  # Less than those names take.
    restore.restore(url, tmp_path / "new")
    again = new_run("fleet", recipe_file.load_recipe(tmp_path / "new/recipe.yaml"))
    assert RunDir(tmp_path / "new").continuation(again).terms == directory.read().terms


@pytest.mark.parametrize("is_folder", [True, False])
def test_a_mirror_that_is_deleted_in_mid_upload_comes_back_claimed(
    s3, tmp_path, monkeypatch, is_folder
):
    url = f"file://{tmp_path}/mirror" if is_folder else s3
    directory, disk = head(tmp_path / "run", url)
    (mirror := Mirror(directory.read(), directory)).upload()
    state, write = summary(play(disk, 9)), Remote.write

    def after_deletion(remote, *path, data):
        monkeypatch.setattr(Remote, "write", write)
        fsspec.core.url_to_fs(url)[0].rm(url, recursive=True)
        write(remote, *path, data=data)

    monkeypatch.setattr(Remote, "write", after_deletion)
    with pytest.raises(RetryableError):
        mirror.upload()
    assert not (tmp_path / "mirror").exists()
    mirror.upload()
    assert Remote(url).run_of("000000") and restored(url, tmp_path / "copy") == state
    assert not is_folder or (tmp_path / "mirror/heads").stat().st_mode & 0o077 == 0


def test_a_mistyped_bucket_is_a_warning_and_is_not_made(s3, tmp_path):
    directory, _ = head(tmp_path / "run", "s3://mistyped/run")
    with pytest.raises(RetryableError, match="The mirror s3://mistyped/run fails"):
        Mirror(directory.read(), directory).upload()
    mirror = Mirror(directory.read(), directory)
    mirror.start(pytest.fail), mirror.close()
    status = mirror.added_to(offline.stopped_status(directory.read(), directory))
    assert "fails with" in status.warnings[0] and status.mirror.age_seconds is None
    assert not fsspec.filesystem("s3").exists("mistyped")


@pytest.mark.long
def test_a_lost_head_is_restored_and_the_same_learners_finish_every_row(
    cluster, s3, model, tmp_path
):
    (project := tmp_path / "project").mkdir()
    sections = tiny.sections(project, shutil.copytree(model, project / "model"), rows=300)
    sections["train"] |= {"batch_size": 1}
    cluster.start("--wait-for=2", **sections, mirror={"url": s3, "every_seconds": 0.5})
    learners = [cluster.learner(name, "--slowdown=3") for name in "ab"]
    wait_for(lambda: (cluster.status()["mirror"]["global_step"] or 0) > 8)
    assert b"skerry_mirror_age_seconds" in metrics.exposition(admin.status_of(cluster.directory))
    cluster.syncer.kill()
    rounds, old = cluster.events("round"), tmp_path / "old"
    cluster.directory.path.rename(old), shutil.rmtree(project)

    mirrored = json.loads(call(*SKERRY, "status", s3, "--json"))
    assert rounds[-1]["time"] - rounds[mirrored["global_step"] - 1]["time"] < 5
    assert "Restored global step" in call(*SKERRY, "restore", s3, cluster.directory.path)
    cluster.recipe = cluster.directory.path / "recipe.yaml"
    cluster.start()
    for learner in learners:
        learner.succeeds()
    status = cluster.status()
    assert status["state"] == "finished" and status["rows"]["merged"] == 300
    assert status["held_out"]["loss"] < status["held_out"]["base_loss"]
    wait_for(lambda: restore.status_of(s3).is_finished)
    with copies.opened(s3) as directory:
        results.export_run(directory, tmp_path / "out")
    assert s3 not in (tmp_path / "out/skerry.json").read_text()
    unattended = sys.executable, "-m", "skerry.deploy.head", cluster.recipe, "--output=unused"
    assert "restored elsewhere" in refusal(*unattended, "--run-dir", old)
