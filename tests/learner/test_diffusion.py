"""Diffusion pipelines: how they are driven, trained in a fleet, and exported."""

import json
import sys

import diffusers
import pytest
import safetensors.torch
import torch
import yaml
from PIL import Image

from skerry.cli.launch.quote import Quote
from skerry.cli.local import results
from skerry.cli.local.samples import write_shapes
from skerry.cli.plan import summary
from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import load_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.deploy.pricing.gpus import parse_machines
from skerry.learner.artifacts.trained import ExportOptions
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.images import Size
from skerry.learner.tasks.diffusion import objective, tracing
from skerry.learner.tasks.registry import task_for
from skerry.learner.training import job
from testbed import tiny_pipelines as pipelines
from testbed.harness import SKERRY, call, torchrun
from tests.support import ranked

CPU = torch.device("cpu")
FAMILIES = pipelines.sd, pipelines.sdxl, pipelines.flux, pipelines.wan


def long(*makers):
    return [pytest.param(make, marks=pytest.mark.long) for make in makers]


def write_recipe(folder, make, rows=24, **sections):
    if make is pipelines.wan:
        data = {"path": str(pipelines.write_clips(folder / "clips", rows)), "resolution": 32}
    else:
        data = {"path": str(write_shapes(folder / "shapes", rows, 16)), "resolution": 16}
        for index, size in enumerate([(30, 15), (15, 30), (40, 20)]):
            Image.new("RGB", size, "red").save(folder / f"shapes/{index}.png")
    recipe = {
        "task": "diffusion",
        "model": {"name": str(pipelines.write(make, folder / "base"))},
        "tuning": {"rank": 4, "alpha": 12},
        "data": data | {"holdout_rows": 4, "frames": 9},
        "train": {"batch_size": 3, "epochs": 2, "lr": 1e-2},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | sections))
    return folder / "recipe.yaml"


def task_from(recipe, *overrides):
    return task_for(RunInputs(new_run("fleet", load_recipe(recipe, overrides))))


@pytest.mark.parametrize(
    "make", [pipelines.sd, *long(pipelines.sdxl, pipelines.flux, pipelines.wan)]
)
def test_two_learners_train_and_stock_diffusers_reloads_the_result(cluster, tmp_path, make):
    task = task_from(write_recipe(tmp_path, make))
    task.prefetch()
    cluster.start("--wait-for=2")
    for learner in [cluster.learner(name) for name in "ab"]:
        learner.succeeds()
    status = cluster.status()
    assert status["rows"]["merged"] == 40 and all(it["merged_steps"] for it in status["learners"])
    assert status["held_out"]["loss"] != status["held_out"]["base_loss"]
    assert status["trainable_params"] == summary.model_size(task.recipe, False).trainable

    samples = ("red",) if make in (pipelines.sd, pipelines.wan) else ()
    results.export_run(cluster.directory, tmp_path / "lora", ExportOptions(samples=samples))
    results.export_run(cluster.directory, f"file://{tmp_path}/whole", ExportOptions(merge=True))
    assert (tmp_path / "lora/samples.png").exists() == bool(samples)
    row = task.held_out_rows().example(0, None).encoded

    def output(model):
        with torch.no_grad():
            return objective.predict(model.eval(), [row], row.sample, torch.tensor([400.0]))

    ours = output(task.for_scoring(results.load_trained(cluster.directory))[0].model)
    name, stock = task.pipeline.denoiser_name, diffusers.DiffusionPipeline.from_pretrained
    adapted = stock(tmp_path / "base")
    assert (output(getattr(adapted, name)) - ours).abs().max() > 1e-2
    adapted.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    for loaded in (adapted, stock(tmp_path / "whole")):
        torch.testing.assert_close(output(getattr(loaded, name)), ours, atol=1e-4, rtol=1e-4)
    scored = results.score(tmp_path / "lora", results.Scoring())
    assert scored.loss == pytest.approx(status["held_out"]["loss"], rel=1e-2)


@pytest.mark.parametrize("make", FAMILIES)
def test_tracing_finds_what_each_pipelines_authors_wrote(tmp_path, make):
    task = task_from(write_recipe(tmp_path, make, rows=6))
    stock = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "base")
    size = Size(48, 32, 5 if make is pipelines.wan else None)
    pixels = torch.rand(3, *[5] * bool(size.frames), 32, 48)
    config, latent = stock.vae.config, stock.vae.encode(pixels[None]).latent_dist.mode()
    if make is pipelines.wan:
        mean, spread = (
            torch.tensor(config[f"latents_{it}"]).view(4, 1, 1, 1) for it in ("mean", "std")
        )
        expected = (latent - mean) / spread
    else:
        expected = (latent - (config.shift_factor or 0)) * config.scaling_factor
    if make is pipelines.flux:
        expected = stock._pack_latents(expected, 1, 4, 16, 24)
    tracer = tracing.Tracer(task.pipeline, CPU, torch.float32)
    torch.testing.assert_close(tracer.encode(pixels, size), expected, atol=1e-5, rtol=1e-4)
    condition = tracer.condition("red", size)
    assert condition["timestep"]["scale"] == (1e-3 if make is pipelines.flux else 1)
    if make is pipelines.sdxl:
        assert condition["arguments"]["added_cond_kwargs"]["time_ids"].tolist() == [
            [32, 48, 0, 0, 32, 48]
        ]


@pytest.mark.parametrize("target", ["epsilon", "v_prediction", "flow"])
def test_the_schedulers_own_step_undoes_each_objective(tmp_path, target):
    make = pipelines.flux if target == "flow" else lambda: pipelines.sd(target)
    pipeline = task_from(write_recipe(tmp_path, make, rows=6)).pipeline
    clean, noise = torch.randn(2, 1, 4, 8, 8)
    noisy, timestep, wanted = objective.Process(pipeline).mix(clean, noise, 0.4)
    if target == "flow":
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        scheduler.set_timesteps(sigmas=[timestep / 1000])
        found = scheduler.step(wanted, scheduler.timesteps[0], noisy).prev_sample
    else:
        (scheduler := pipeline.outline.scheduler).set_timesteps(10)
        found = scheduler.step(wanted, timestep, noisy).pred_original_sample
    torch.testing.assert_close(found, clean, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [*long(pipelines.sdxl), pipelines.flux])
@pytest.mark.process
@pytest.mark.long
def test_sharded_ranks_train_mixed_buckets_as_one_process_does(tmp_path, make):
    recipe = write_recipe(tmp_path, make, rows=12, tuning={"method": "full"})
    flags = "train.lr=1e-4", "train.epochs=1", "train.warmup=0", "train.gradient_checkpointing=true"
    job.train_alone(
        load_recipe(recipe, [*flags, "train.micro_batch_size=1"]), RunDir(tmp_path / "one"), False
    )
    sharded = (
        "-m",
        "skerry.learner",
        "--recipe",
        recipe,
        "--run-dir",
        tmp_path / "two",
        "--shard=fsdp",
    )
    call(*torchrun(2), *sharded, *(f"--set={it}" for it in flags))
    results.export_run(RunDir(tmp_path / "two"), tmp_path / "out")
    one, two, base = (
        results.score(tmp_path / name, results.Scoring(before_training=before)).loss
        for name, before in (("one", False), ("out", False), ("one", True))
    )
    assert abs(one - two) < 0.01 * (base - one)


@pytest.mark.long
def test_qlora_trains_on_a_4_bit_denoiser_and_exports_for_the_whole_one(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    path = write_recipe(tmp_path, pipelines.flux, rows=12, tuning={"method": "qlora"})
    loaded = ranked.load(path, "model.dtype=bfloat16", "train.gradient_checkpointing=true")
    layers = [it for it in loaded.objective.model.modules() if hasattr(it, "lora_A")]
    assert {type(it.base_layer.weight).__name__ for it in layers} == {"Params4bit"}
    before, baseline = loaded.measure(4).loss, loaded.baseline(RunDir(tmp_path))
    loaded.train(baseline), baseline.close()
    assert loaded.measure(4).loss < before

    (run := RunDir(tmp_path / "run")).path.mkdir()
    run.write(loaded.task.inputs.run)
    job._save_baseline(run, loaded, baseline)
    results.export_run(run, tmp_path / "out")
    scores = [
        results.score(tmp_path / "out", results.Scoring(before_training=it)) for it in (False, True)
    ]
    assert scores[0].loss < scores[1].loss


def test_flux_fits_24_gb_with_qlora_alone(tmp_path):
    path = write_recipe(tmp_path, pipelines.flux, rows=6)
    with torch.device("meta"):
        diffusers.FluxTransformer2DModel(guidance_embeds=True).save_config(
            tmp_path / "base/transformer"
        )
    for method, fits in (("qlora", True), ("lora", False)):
        recipe = load_recipe(path, [f"tuning.method={method}", "data.resolution=1024"])
        size = summary.model_size(recipe, False)
        assert size.parameters > 11e9
        assert Quote(recipe, size, None, None).fits(parse_machines("l4")) == fits


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: pipelines.sd(scheduler=diffusers.EDMEulerScheduler()), r"scheduler \(EDMEuler"),
        (
            lambda: diffusers.StableDiffusionControlNetPipeline(
                **(it := pipelines.sd()).components,
                controlnet=diffusers.ControlNetModel.from_unet(it.unet),
                requires_safety_checker=False,
            ),
            r"controlnet \(ControlNetModel\)",
        ),
        (lambda: diffusers.DDPMPipeline(pipelines.unet(), diffusers.DDPMScheduler()), "its vae"),
        (
            lambda: diffusers.StableDiffusionInpaintPipeline(**pipelines.sd().components),
            "its pipeline: it does not run on a prompt",
        ),
    ],
)
def test_an_unsupported_pipeline_is_refused_by_its_component(tmp_path, make, fault):
    with pytest.raises(SkerryError, match=fault):
        task_from(write_recipe(tmp_path, make, rows=6)).prefetch()


def test_an_index_cannot_make_a_learner_import_code(tmp_path):
    recipe, index = write_recipe(tmp_path, pipelines.sd, rows=6), tmp_path / "base/model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"text_encoder": ["this", "s"]}))
    with pytest.raises(SkerryError, match="--trust-remote-code"):
        task_from(recipe).prefetch()
    assert "this" not in sys.modules


def test_latents_are_encoded_once(tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, pipelines.sd, rows=6)
    task_from(recipe).prefetch()
    monkeypatch.setattr(tracing.Tracer, "__init__", None)
    task = task_from(recipe, "train.seed=5")
    task.prefetch()
    first, again = (it.held_out_rows().example(1, None) for it in (task, task_from(recipe)))
    assert (first.seed, first.level) == (again.seed, again.level)


@pytest.mark.process
@pytest.mark.long
def test_check_and_a_launchs_bundle_see_the_same_pictures(tmp_path):
    recipe = write_recipe(tmp_path, pipelines.sd)
    flags = "--gpu=aws:l4", "--output=s3://b/m", "--dry-run", "--out", tmp_path / "dry"
    call(*SKERRY, "launch", recipe, *flags)
    assert "diffusers==" in (tmp_path / "dry/build/requirements.txt").read_text()
    report = json.loads(call(*SKERRY, "check", tmp_path / "dry/inputs/recipe.yaml", "--json"))
    assert report["buckets"] == {"16x16": 21, "24x8": 2, "8x24": 1}
    assert (report["usable"], report["objective"]) == (24, "v_prediction")


def test_a_long_caption_is_named_and_a_missing_weight_is_refused(tmp_path):
    recipe = write_recipe(tmp_path, pipelines.sd, rows=6)
    listing = tmp_path / "shapes/metadata.jsonl"
    first, *rest = map(json.loads, listing.read_text().splitlines())
    rows = [first | {"text": "red " * 200, "mask": "a.png"}, *rest]
    listing.write_text("\n".join(map(json.dumps, rows)))
    notes = " ".join(task_from(recipe).survey(0).facts["notes"])
    assert "1 captions, such as" in notes and "not trained on: mask" in notes
    (path,) = tmp_path.glob("base/text_encoder/*.safetensors")
    kept = {name: it.clone() for name, it in [*safetensors.torch.load_file(path).items()][1:]}
    safetensors.torch.save_file(kept, path)
    with pytest.raises(SkerryError, match="lacks 1 of its weights"):
        task_from(recipe).prefetch()
