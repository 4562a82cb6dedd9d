"""What TensorBoard and an offline W&B are given."""

import dataclasses

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import recipe_from
from skerry.common.config.run_dir import RunDir
from skerry.common.status import HeldOut, Sample
from skerry.syncer.monitoring import status, trackers
from testbed import tiny


def test_answers_and_figures_arrive_and_the_datas_folder_does_not(tmp_path, model, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(trackers, "_CLOSE_SECONDS", 120)
    (folder := tmp_path / "private-folder").mkdir()
    log = {"tensorboard": True, "wandb_project": "tests"}
    run = new_run("fleet", recipe_from(tiny.sections(folder, model, log=log)))
    held_out = HeldOut(1.0, 4, None, 1.0, 4, {"accuracy": 0.75}, {}, [Sample("Why?", "*Because.*")])
    found = dataclasses.replace(status.before_creation(run, live=True), held_out=held_out)
    trackers.Trackers(run, RunDir(tmp_path), lambda: found).close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert b"*Because.*" in events.Tensors("samples/0")[0].tensor_proto.string_val[0]
    assert events.Tensors("held_out/accuracy")
    assert "*Because.*" in next(tmp_path.glob("wandb/offline*/**/*.table.json")).read_text()
    logged = next(tmp_path.glob("wandb/offline*/*.wandb")).read_bytes()
    assert b"train.jsonl" in logged and b"private-folder" not in logged
