"""The model card of an export."""

from pathlib import PurePosixPath

import yaml

from .trained import Trained


def model_card(trained: Trained, is_adapter: bool) -> str:
    """Local paths and URLs are cut to their last part: a card gets published."""
    recipe = trained.run.recipe.model_dump(mode="json")
    for section, key in (
        ("model", "name"),
        *(("data", it) for it in ("path", "eval_path", "chat_template")),
    ):
        value = recipe[section][key]
        if value and (value.startswith("/") or "://" in value):
            recipe[section][key] = PurePosixPath(value.partition("?")[0]).name
    recipe["model"]["revision"] = trained.spec.model_revision
    is_diffusion = recipe["task"] == "diffusion"
    header: dict[str, object] = {"library_name": "diffusers", "tags": ["skerry"]}
    if not is_diffusion:
        header["library_name"] = "peft" if is_adapter else "transformers"
        header["pipeline_tag"] = "text-generation"
    if trained.spec.model_revision and recipe["model"]["init"] == "pretrained":
        header["base_model"] = recipe["model"]["name"]
    facts = [f"Trained with Skerry, and exported at step {trained.step}."]
    if trained.held_out_loss is not None:
        facts.append(f"Its held-out loss is {trained.held_out_loss:.4f}.")
    # An indented block has no end that a value in it could imitate.
    block = "".join(f"    {it}\n" for it in yaml.safe_dump(recipe, sort_keys=False).splitlines())
    text = " ".join([*facts, *trained.warnings])
    title = (
        "LoRA adapter" if is_adapter else "Diffusion model" if is_diffusion else "Language model"
    )
    return f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n\n{text}\n\n## Recipe\n\n{block}"
