"""One contender of `trainer.py`. Writes each step's end, tokens and loss, and the peak memory."""

import json
import os
import re
import runpy
import signal
import sys
import time
from pathlib import Path

FLEET_STEPS = 50
"""Two full syncs at the longest interval."""

steps = []


def note(tokens, loss):
    if (torch := sys.modules["torch"]).cuda.is_available():
        torch.cuda.synchronize()
    steps.append([time.monotonic(), tokens, loss])


def skerry(*flags, in_fleet=False):
    """The learner's own command."""
    from skerry.common.process import exits, hardware

    exits.collect_rarely(), hardware.tune_allocators()  # As the command does, before torch.
    from skerry.learner.fleet.connect import Fleet
    from skerry.learner.training.baseline import Baseline

    kind = Fleet if in_fleet else Baseline
    step = kind.step

    def noted(self, tokens, loss=None):
        note(tokens, loss)
        if in_fleet and len(steps) == FLEET_STEPS:
            os.kill(os.getpid(), signal.SIGTERM)
        step(self, tokens, loss)

    kind.step, sys.argv = noted, ["skerry.learner", *flags]
    try:
        runpy.run_module("skerry.learner", run_name="__main__")
    except SystemExit:
        if len(steps) != FLEET_STEPS or not in_fleet:
            raise


def trl(job_file, settings):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    job, settings = json.loads(Path(job_file).read_text()), json.loads(settings)
    rows, batch, has_gpu = job["rows"], job["batch"], torch.cuda.is_available()
    has_bf16 = has_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    half, is_lora = torch.bfloat16 if has_bf16 else torch.float16, job["method"] == "lora"
    has_flash = has_bf16 and transformers.utils.is_flash_attn_2_available()
    torch.backends.cuda.enable_cudnn_sdp(False)  # So that it needs no padding to fixed shapes.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"],
        dtype=half if has_gpu and is_lora else torch.float32,
        attn_implementation="flash_attention_2" if has_flash else "sdpa",
    )
    torch.manual_seed(0)
    if is_lora:
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    fields = trl.SFTConfig.__dataclass_fields__
    recompute = "activation" if "activation_checkpointing" in fields else "gradient"
    arguments = trl.SFTConfig(
        str(Path(job_file).with_name("trl")),
        num_train_epochs=1,
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=has_bf16,
        fp16=has_gpu and not has_bf16,
        max_length=None,
        pad_to_multiple_of=None,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **{f"{recompute}_checkpointing": False} | settings,
    )

    class Watcher(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                own = rows[batch * len(steps) :][:batch]
                note(sum(len(it["input_ids"]) for it in own), logs["loss"])

    data = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(model, arguments, train_dataset=data, callbacks=[Watcher()])
    trainer.train()
    trainer.save_model()


def peak_memory():
    if (torch := sys.modules["torch"]).cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    out, contender, *rest = sys.argv[1:]
    trl(*rest) if contender == "trl" else skerry(*rest, in_fleet=contender == "fleet")
    Path(out).write_text(json.dumps({"steps": steps, "memory": peak_memory()}))
