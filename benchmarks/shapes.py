"""A small diffusion model learns coloured shapes: alone, and on 2 learners through a SIGKILL.

Give it a folder, in which it resumes, and any flags for the syncer. The fleet's samples are in
`fleet/export/samples.png` there.
"""

import json
import sys
import time
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image

from skerry.cli.local.samples import write_shapes
from testbed import tiny_pipelines
from testbed.harness import LEARNER, SKERRY, Cluster, call, wait_for

SIDE, BATCH = 16, 32
PROMPTS = "red circle", "green square", "blue circle", "yellow square"


def write_pipeline(folder):
    """The autoencoder is trained here. The text encoder stays random, and the UNet starts so."""
    files = sorted(write_shapes(folder / "shapes", 2256, SIDE).glob("*.png"))
    pixels = (
        torch.from_numpy(np.stack([Image.open(it) for it in files])).permute(0, 3, 1, 2) / 127.5 - 1
    )
    torch.manual_seed(0)
    vae, steps = tiny_pipelines.vae(mid_block_add_attention=False), 500
    optimizer = torch.optim.Adam(vae.parameters())
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        batch = pixels[torch.randint(len(pixels), [16])]
        latent = vae.encode(batch).latent_dist
        loss = (
            vae.decode(latent.sample()).sample - batch
        ).square().mean() + 1e-5 * latent.kl().mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    vae.register_to_config(
        scaling_factor=1 / vae.encode(pixels[:256]).latent_dist.mode().std().item()
    )
    scheduler = diffusers.DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        clip_sample=False,
        steps_offset=1,
    )
    unet = tiny_pipelines.unet(block_out_channels=(32, 32))
    tiny_pipelines.sd(vae=vae, unet=unet, scheduler=scheduler).save_pretrained(folder / "base")


def held_out_loss(run):
    return json.loads(call(*SKERRY, "eval", run, "--json"))["loss"]


def main(folder, flags):
    torch.set_num_threads(1)
    if not (folder / "base").exists():
        write_pipeline(folder)
    (folder / "fleet").mkdir(exist_ok=True)
    with Cluster(folder / "fleet") as cluster:
        cluster.write_recipe(
            task="diffusion",
            model={"name": str(folder / "base"), "init": "random"},
            tuning={"method": "full"},
            data={"path": str(folder / "shapes"), "holdout_rows": 256, "caption_dropout": 0.1},
            train={"epochs": 24, "batch_size": BATCH // 2, "lr": 3e-3},
            eval={"every": 0},
        )
        alone = "--recipe", cluster.recipe, "--run-dir", folder / "baseline"
        call(*LEARNER, *alone, f"--set=train.batch_size={BATCH}")
        cluster.start("--wait-for=2", *flags)
        steady, victim = cluster.learner("steady"), cluster.learner("victim")
        wait_for(lambda: time.sleep(1) or cluster.status()["progress"] > 0.5, 3600)
        victim.kill()
        for learner in (cluster.learner("victim"), steady):
            learner.succeeds(3600)
        samples = (f"--sample={prompt}" for prompt in PROMPTS)
        call(*SKERRY, "export", cluster.directory.path, "--out", folder / "fleet/export", *samples)
        status = cluster.status()
    baseline, fleet = held_out_loss(folder / "baseline"), held_out_loss(folder / "fleet/export")
    print(f"baseline {baseline:.4f}, fleet {fleet:.4f} ({fleet / baseline - 1:+.2%})")
    print({key: status[key] for key in ("trainable_params", "interval_steps", "rows")})


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
