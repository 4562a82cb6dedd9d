"""Translates the keys of the optimizer, the schedule, the measurements and the trackers."""

import re

from .translation import Keys, Translation

_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant_with_warmup": "constant"}


def translate(keys: Keys, into: Translation) -> None:
    if (rate := keys.take(float, "learning_rate")) is None:
        keys.refuse("learning_rate", "it is missing")
    into.set("train.lr", rate)
    epochs, steps = keys.take(float, "num_epochs") or 1, keys.take(int, "max_steps") or 0
    into.set(*(("train.max_steps", steps) if steps > 0 else ("train.epochs", epochs)))
    _optimizer(keys, into)
    _schedule(keys, into)
    into.set("train.seed", keys.take(int, "seed"))
    _measurements(keys, into, epochs, steps)
    is_on = keys.take(bool, "use_wandb") is not False and keys.left.get("wandb_mode") != "disabled"
    if is_on and (project := keys.take(str, "wandb_project")):
        into.set("log.wandb_project", project)
        into.set("log.wandb_entity", keys.take(str, "wandb_entity"))
        into.set("log.name", keys.take(str, "wandb_name"))
    into.set("log.tensorboard", keys.take(bool, "use_tensorboard"), False)


def _optimizer(keys: Keys, into: Translation) -> None:
    name = keys.take(str, "optimizer") or "adamw_torch"
    is_adamw = re.fullmatch(r"(paged_|ao_)?adamw(_torch|_bnb|_hf|_apex)?(_fused|_\d+bit)?", name)
    if name == "muon":
        into.set("train.optimizer", "muon")
    elif not is_adamw:
        keys.refuse("optimizer", f"Skerry has AdamW and Muon. Take adamw_torch in place of {name}")
    elif name.endswith(("_8bit", "_4bit")):
        into.set("train.optimizer", "adamw_8bit")
        if "torch" in name or "ao_" in name or name.endswith("_4bit"):
            into.remark("train.optimizer", f"bitsandbytes' 8-bit AdamW stands in for {name}.")
    betas = keys.take(float, "adam_beta1") or 0.9, keys.take(float, "adam_beta2") or 0.999
    into.set("train.betas", list(betas), [0.9, 0.999])
    if (epsilon := keys.take(float, "adam_epsilon")) not in (None, 1e-8):
        into.remark("train", f"AdamW's epsilon is 1e-8, in place of {epsilon:g}.")
    into.set("train.weight_decay", keys.take(float, "weight_decay"), 0)
    if (norm := keys.take(float, "max_grad_norm")) not in (None, 1):
        into.recipe["train.max_grad_norm"] = norm or None


def _schedule(keys: Keys, into: Translation) -> None:
    name = keys.take(str, "lr_scheduler") or "cosine"
    steps, share = keys.take(float, "warmup_steps"), keys.take(float, "warmup_ratio")
    if name == "cosine" and keys.left.get("cosine_min_lr_ratio") == 1:
        keys.take(float, "cosine_min_lr_ratio")
        name = "constant_with_warmup"
    if name == "constant":
        name, steps = "constant_with_warmup", 0
    if name not in _SCHEDULES:
        keys.refuse("lr_scheduler", f"Skerry has cosine, linear and constant, and no {name}")
    into.set("train.schedule", _SCHEDULES.get(name), "cosine")
    if steps is not None and steps >= 1:
        into.set("train.warmup_steps", max(2, int(steps)))  # axolotl makes 2 of a 1.
    elif steps is not None or share is not None:
        into.set("train.warmup", share if steps is None else steps)
    else:
        into.remark("train", "The warm-up takes 3% of the run. axolotl ends it by step 100.")


def _measurements(keys: Keys, into: Translation, epochs: float, steps: int) -> None:
    per_epoch, patience = (
        keys.take(int, "evals_per_epoch"),
        keys.take(int, "early_stopping_patience"),
    )
    keeps_best = keys.take(bool, "load_best_model_at_end")
    if per_epoch and steps <= 0:
        into.set("eval.every", round(min(1.0, 1 / (per_epoch * epochs)), 4), 0.1)
    elif patience:
        into.remark("eval", "Patience counts measurements, which come after each tenth of the run.")
    into.set("eval.patience", patience)
    if keeps_best and not patience:
        into.remark("eval", "load_best_model_at_end is `skerry export --best`.")
    if keys.left.get("metric_for_best_model") in ("loss", "eval_loss"):
        keys.has_no_effect("metric_for_best_model")
