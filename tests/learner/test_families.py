"""A short training and an export, on tiny configs of many model families."""

import copy
import json
from unittest import mock

import fsspec
import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
import yaml

from skerry.cli.local import results
from skerry.common.config.recipe_file import load_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.learner.artifacts.trained import ExportOptions
from skerry.learner.tasks.language import export, models
from skerry.learner.training import job
from testbed import tiny
from testbed.tiny import SMALL
from tests.support import ranked

IDS = torch.arange(3, 23)[None]
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def omni():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10000.0}
    thinker = {
        "vision_start_token_id": 270,
        "text_config": SMALL | {"rope_parameters": rope},
        "audio_config": {
            "encoder_layers": 1,
            "d_model": 16,
            "encoder_attention_heads": 1,
            "encoder_ffn_dim": 16,
            "output_dim": 32,
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 1,
            "out_hidden_size": 32,
        },
    }
    config = hf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    return hf.Qwen2_5OmniForConditionalGeneration(config)


def causal(config):
    """Saving a model writes its dtype into its config, so each gets a copy."""
    return lambda: hf.AutoModelForCausalLM.from_config(copy.deepcopy(config))


FAMILIES = {
    "llama": causal(hf.LlamaConfig(**SMALL, tie_word_embeddings=True)),
    "qwen3": causal(hf.Qwen3Config(**SMALL, head_dim=16)),
    "phi3": causal(hf.Phi3Config(**SMALL)),
    "gpt2": causal(
        hf.GPT2Config(vocab_size=272, n_embd=32, n_layer=2, n_head=2, initializer_range=0.1)
    ),
    "mixtral": causal(hf.MixtralConfig(**SMALL, num_local_experts=4)),
    "gpt-oss": causal(
        hf.GptOssConfig(**SMALL, head_dim=16, num_local_experts=4, num_experts_per_tok=2)
    ),
    "gemma3": causal(
        hf.Gemma3Config(
            text_config=SMALL | {"head_dim": 16},
            vision_config=VISION | {"image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
        )
    ),
    "qwen-omni": omni,
}


@pytest.fixture
def prepare(tmp_path):
    def prepare(build, **sections):
        torch.manual_seed(0)
        build().save_pretrained(tmp_path / "base")
        tiny.tokenizer().save_pretrained(tmp_path / "base")
        if build is omni:
            torch.save({}, tmp_path / "base/spk_dict.pt")
        sections = tiny.sections(tmp_path, tmp_path / "base", rows=32, **sections)
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(sections))
        return tmp_path / "recipe.yaml"

    return prepare


@pytest.fixture
def trained(prepare, tmp_path, monkeypatch):
    """Returns the run directory, and the logits of the model that was in memory."""

    def train(build, **sections):
        jobs, save = [], job._save_baseline
        monkeypatch.setattr(job, "_save_baseline", lambda *it: (jobs.append(it[1]), save(*it)))
        job.train_alone(load_recipe(prepare(build, **sections)), RunDir(tmp_path / "run"), False)
        return RunDir(tmp_path / "run"), logits(jobs[0].objective.model)

    return train


@torch.no_grad()
def logits(model):
    return models.language_model(model.eval())(input_ids=IDS).logits


def stock(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(hf, name).from_pretrained(folder)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_and_exports(trained, tmp_path, family, method):
    run, expected = trained(FAMILIES[family], tuning={"method": method})
    base = stock(tmp_path / "base")
    assert (logits(base) - expected).abs().max() > 0.01
    results.export_run(run, tmp_path / "whole", ExportOptions(merge=True))
    whole = stock(tmp_path / "whole")
    torch.testing.assert_close(logits(whole), expected, atol=1e-4, rtol=0)

    before, after = base.state_dict(), whole.state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert before.keys() == after.keys()
    assert not any(part in name for name in changed for part in ("vis", "audio", "projector"))
    assert any("experts" in name for name in changed) == (family in ("mixtral", "gpt-oss"))
    if method == "lora":
        assert not any(part in name for name in changed for part in (".gate.", "router", "lm_head"))
        results.export_run(run, tmp_path / "adapter")
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        torch.testing.assert_close(logits(adapted), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "tuning",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"targets": ["lm_head", "v_proj"]},
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_tied_weights_that_were_trained_apart_stay_apart(trained, tmp_path, tuning):
    run, expected = trained(FAMILIES["llama"], tuning=tuning)
    results.export_run(run, tmp_path / "out")
    adapted = peft.PeftModel.from_pretrained(stock(tmp_path / "base"), tmp_path / "out")
    torch.testing.assert_close(logits(adapted), expected, atol=1e-4, rtol=0)
    results.export_run(run, tmp_path / "out", ExportOptions(merge=True))
    assert not json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]
    assert not (tmp_path / "out/adapter_config.json").exists()
    torch.testing.assert_close(logits(stock(tmp_path / "out")), expected, atol=1e-4, rtol=0)


def test_a_low_precision_base_is_merged_in_float32_and_the_gap_is_printed(
    trained, tmp_path, capsys
):
    run, expected = trained(lambda: FAMILIES["qwen3"]().bfloat16())
    results.export_run(run, tmp_path / "exact", ExportOptions(merge=True))
    torch.testing.assert_close(logits(stock(tmp_path / "exact")), expected, atol=1e-4, rtol=0)
    results.export_run(
        run, tmp_path / "half", ExportOptions(True, "bfloat16", max_shard_size="20KB")
    )
    assert "in bfloat16, its logits differ by" in capsys.readouterr().out
    assert len(list((tmp_path / "half").glob("model-*.safetensors"))) > 2
    rounded = {name: it.bfloat16() for name, it in stock(tmp_path / "exact").state_dict().items()}
    torch.testing.assert_close(dict(stock(tmp_path / "half").state_dict()), rounded, atol=0, rtol=0)
    card = (tmp_path / "half/README.md").read_text()
    assert "path: train.jsonl" in card and str(tmp_path) not in card


def test_qlora_merges_into_the_unquantized_base(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    wide = causal(hf.LlamaConfig(**SMALL | {"hidden_size": 64, "intermediate_size": 128}))
    run, _ = trained(wide, tuning={"method": "qlora", "targets": ["q_proj"]})
    results.export_run(run, tmp_path / "out", ExportOptions(merge=True))
    assert "On the 4-bit base" in capsys.readouterr().out
    before, after = (
        safetensors.torch.load_file(tmp_path / it / "model.safetensors") for it in ("base", "out")
    )
    assert all(torch.equal(before[name], after[name]) != ("q_proj" in name) for name in before)


def test_an_export_that_does_not_reload_is_not_written(trained, tmp_path, monkeypatch):
    run, _ = trained(FAMILIES["llama"])
    monkeypatch.setattr(export, "_merged", lambda model: model.unload())
    with pytest.raises(SkerryError, match="does not reload as it was trained"):
        results.export_run(run, tmp_path / "out", ExportOptions(merge=True))
    assert not list((tmp_path / "out").iterdir())


def test_a_bucket_and_the_hub_as_destinations(trained, monkeypatch):
    run, _ = trained(FAMILIES["llama"])
    results.export_run(run, "memory://bucket/out")
    assert fsspec.filesystem("memory").exists("/bucket/out/adapter_model.safetensors")
    with pytest.raises(SkerryError, match=r"not an earlier export.*The export is in"):
        results.export_run(run, "memory://bucket")

    api, uploaded = mock.create_autospec(huggingface_hub.HfApi, instance=True), []
    api.upload_folder.side_effect = lambda **it: uploaded.extend(
        f.name for f in it["folder_path"].iterdir()
    )
    api.model_info.return_value = huggingface_hub.ModelInfo(id="me/model", private=True)
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    results.export_run(run, "hf://me/model")
    api.create_repo.assert_called_once_with("me/model", private=True, exist_ok=True)
    assert {"README.md", "adapter_config.json", "chat_template.jinja"} <= set(uploaded)


def test_a_template_that_training_supplied_is_exported(trained, tmp_path):
    data = {"path": str(tmp_path / "train.jsonl"), "chat_template": "plain"}
    run, _ = trained(FAMILIES["llama"], data=data)
    results.export_run(run, tmp_path / "out")
    assert "Assistant:" in hf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def test_what_a_model_cannot_do_is_refused(prepare, monkeypatch):
    recipe = prepare(causal(hf.MambaConfig(vocab_size=272, hidden_size=16, num_hidden_layers=1)))
    with pytest.raises(SkerryError, match="lets packed rows see each other"):
        ranked.load(recipe, "tuning.method=full", "data.packing=true")
    with pytest.raises(SkerryError, match="has no module q_proj"):
        ranked.load(recipe, "tuning.targets=[q_proj]")
    monkeypatch.setattr(hf.MambaForCausalLM, "supports_gradient_checkpointing", False)
    with pytest.raises(SkerryError, match=r"does not support train\.gradient_checkpointing"):
        ranked.load(recipe, "tuning.method=full", "train.gradient_checkpointing=true")


def test_a_config_cannot_name_a_kernel_to_download(prepare, tmp_path):
    recipe, path = prepare(FAMILIES["llama"]), tmp_path / "base/config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"attn_implementation": "some/kernel"})
    )
    with pytest.raises(SkerryError, match="pass --trust-remote-code"):
        ranked.load(recipe)


def test_a_run_that_used_flash_attention_exports_without_a_gpu(trained, tmp_path):
    run, expected = trained(FAMILIES["llama"], tuning={"method": "full"})
    text = run.run_file.read_text()
    assert '"attn_implementation": "auto"' in text
    run.run_file.write_text(text.replace('ation": "auto"', 'ation": "flash_attention_2"'))
    results.export_run(run, tmp_path / "out")
    torch.testing.assert_close(logits(stock(tmp_path / "out")), expected)
