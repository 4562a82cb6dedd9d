"""`skerry import`. The expected texts are what axolotl 0.18 makes of the same files."""

import pytest
import yaml
from typer.testing import CliRunner

from skerry.cli.main import app
from skerry.common.config.pinning import new_run
from skerry.common.config.recipe_file import load_recipe
from skerry.common.errors import SkerryError
from skerry.learner.artifacts.base import Base
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.built_in_templates import BUILT_IN
from skerry.learner.tasks.language import base_files
from skerry.learner.tasks.registry import task_for
from testbed import tiny
from tests.support import ranked

LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
ALPACA = {"instruction": "Add.", "input": "", "output": "4"}
TURNS = [{"who": "customer", "says": "2 + 2?"}, {"who": "agent", "says": "4"}]
CHAT = {"type": "chat_template", "field_messages": "talk"}
CHAT |= {"message_property_mappings": {"role": "who", "content": "says"}}
CHAT |= {"roles": {"user": ["customer"], "assistant": ["agent"]}}


@pytest.fixture
def imported(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def translate(rows, dataset, *flags, **keys):
        tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        document = {"base_model": str(model), "learning_rate": "2e-4", "sequence_len": 256}
        document |= LORA | {"datasets": [{"path": "rows.jsonl", **dataset}]} | keys
        (tmp_path / "job.yml").write_text(yaml.safe_dump(document))
        (out := tmp_path / "new/recipe.yaml").unlink(missing_ok=True)
        result = CliRunner().invoke(app, ["import", "job.yml", f"--out={out}", *flags])
        if result.exception:
            raise result.exception
        translate.said, translate.path = result.output, out
        return load_recipe(out)

    return translate


def texts(recipe):
    """Each side of each training row: its whole text, and what is trained."""
    task = task_for(RunInputs(new_run("fleet", recipe)))
    rows, tokenizer = task.training_rows(), task.data.tokenizer
    examples = (rows.example(index, None) for index in range(len(rows)))
    sides = (side for example in examples for side in getattr(example, "sides", ()))
    return [(tokenizer.decode(side.input_ids), *tiny.targets(tokenizer, side)) for side in sides]


def test_alpacas_wording_with_and_without_an_input_and_a_long_row_is_dropped(imported):
    rows = [ALPACA | {"text": "x"}, ALPACA | {"input": "2 + 2"}, ALPACA | {"output": "4" * 300}]
    task = "Below is an instruction that describes a task"
    request = (
        ". Write a response that appropriately completes the request.\n\n### Instruction:\nAdd."
    )
    answer = "\n\n### Response:\n4<|im_end|>"
    context = ", paired with an input that provides further context"
    recipe = imported(rows, {"type": "alpaca"})
    assert texts(recipe) == [
        (task + request + answer, "4<|im_end|>"),
        (f"{task}{context}{request}\n\n### Input:\n2 + 2{answer}", "4<|im_end|>"),
    ]
    turns = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "4"}]
    exported = tiny.tokenizer(template=BUILT_IN["alpaca"])
    assert exported.apply_chat_template(turns, tokenize=False) == task + request + answer


@pytest.mark.parametrize(
    ("keys", "text", "trained"),
    [
        (
            {},
            "<|im_start|>user\n2 + 2?<|im_end|>\n<|im_start|>assistant\n4<|im_end|>\n",
            "<|im_end|>",
        ),
        (
            {"chat_template": "llama3"},
            "<|start_header_id|>user<|end_header_id|>\n\n2 + 2?<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n4<|eot_id|>",
            "<|eot_id|>",
        ),
        (
            {"chat_template": "gemma"},
            "<start_of_turn>user\n2 + 2?<end_of_turn>\n<start_of_turn>model\n4<end_of_turn>\n",
            "<end_of_turn>",
        ),
        (
            {"chat_template": "phi_3"},
            "<|user|>\n2 + 2?<|end|>\n<|assistant|>\n4<|end|>\n",
            "<|end|>",
        ),
        (
            {
                "chat_template_jinja": "{% for m in messages %}{{ m.role }}: {{ m.content }}"
                "{{ eos_token }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}",
                "special_tokens": {"eos_token": "<stop>", "pad_token": "<pad>"},
            },
            "user: 2 + 2?<stop>assistant: 4<stop>",
            "<stop>",
        ),
    ],
)
def test_a_chat_with_its_own_names_under_each_template(imported, keys, text, trained):
    assert texts(imported([{"talk": TURNS}], CHAT, **keys)) == [(text, f"4{trained}")]


def test_special_tokens_reach_the_export(imported, tmp_path):
    special = {"eos_token": "<stop>", "pad_token": "<|im_start|>"}
    recipe = imported([ALPACA], {"type": "alpaca"}, special_tokens=special)
    base = task_for(RunInputs(new_run("fleet", recipe))).data.base
    (tmp_path / "out").mkdir()
    base_files.write_tokenizer(base, None, tmp_path / "out")
    reloaded = Base(str(tmp_path / "out"), None, False).stock_tokenizer()
    assert special.items() <= reloaded.special_tokens_map.items()
    assert base.vocabulary.markers == base.vocabulary.stops == ("<stop>",)


def test_a_preference_ends_at_the_eos(imported):
    row = {"talk": TURNS[:1], "good": TURNS[1], "bad": TURNS[1] | {"says": "5"}}
    dataset = CHAT | {"type": "chat_template.default", "field_chosen": "good"}
    recipe = imported([row], dataset | {"field_rejected": "bad"}, rl="dpo", rl_beta=0.3)
    assert [side[1] for side in texts(recipe)] == ["4<|im_end|>", "5<|im_end|>"]
    assert recipe.dpo.beta == 0.3


def test_slices_a_held_out_share_and_a_mix_of_wordings(imported):
    rows = [ALPACA | {"output": str(number)} for number in range(50)]
    recipe = imported(rows, {"type": "alpaca", "split": "train[10%:-5]"}, val_set_size=0.25)
    trained = {int(answer.removesuffix("<|im_end|>")) for _, answer in texts(recipe)}
    assert len(trained) == 30 and trained < set(range(5, 45))
    tail = {"path": "rows.jsonl", "type": "alpaca", "split": "train[45:]"}
    recipe = imported(rows, tail | {"split": "train[:45]"}, test_datasets=[tail])
    task = task_for(RunInputs(new_run("fleet", recipe)))
    assert (len(task.training_rows()), len(task.held_out_rows())) == (45, 5)
    both = [tail, {"path": "rows.jsonl", "split": "train[:1]", "type": "chat_template"}]
    found = texts(imported(rows, {}, datasets=both))
    assert sorted(text[:5] for text, _ in found) == ["<|im_", *["Below"] * 5]


def test_the_batch_counts_gpus_and_under_packing_the_rows_that_fit(imported):
    rows, batch = [{"talk": TURNS}] * 99, {"micro_batch_size": 2, "gradient_accumulation_steps": 3}
    assert imported(rows, CHAT, **batch).batch == 6 and "one GPU" in imported.said
    assert imported(rows, CHAT, "--gpus=8", context_parallel_size=2, **batch).batch == 24
    recipe = imported(rows, CHAT, sample_packing=True, **batch)
    assert recipe.batch == round(6 * 256 / 28) and "At 28 tokens a row" in imported.path.read_text()
    far = CHAT | {"path": "someone/rows", "data_files": "a.jsonl"}
    with pytest.raises(SkerryError, match="--tokens-per-row"):
        imported(rows, far, sample_packing=True)
    recipe = imported(rows, far, "--tokens-per-row=64", sample_packing=True)
    assert (recipe.batch, recipe.data.files) == (4, ("a.jsonl",))


def test_the_adapter_and_the_schedule_and_each_other_key_is_named(imported):
    keys = {"lora_target_linear": False, "lora_target_modules": r"model\.layers\.1\.mlp\..*_proj"}
    keys |= {"optimizer": "adamw_torch_4bit", "lr_scheduler": "constant", "warmup_steps": 9}
    keys |= {"max_steps": 20, "num_epochs": 9, "max_grad_norm": 0, "deepspeed": "z.json"}
    keys |= {"wandb_project": "p", "wandb_entity": "team", "neftune_noise_alpha": None}
    recipe = imported([ALPACA] * 9, {"type": "alpaca"}, **keys)
    train = recipe.train
    assert (train.schedule, train.warmup, train.budgets) == ("constant", 0, {"max_steps": 20})
    assert (train.lr, train.max_grad_norm, recipe.log.wandb_entity) == (2e-4, None, "team")
    assert "# bitsandbytes' 8-bit AdamW stands in for adamw_torch_4bit" in imported.path.read_text()
    assert all(key in imported.said for key in ("deepspeed", "neftune_noise_alpha"))
    model = ranked.load(imported.path, "train.optimizer=adamw").objective.model
    adapted = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert len(adapted) == 6 and all("layers.1.mlp" in name for name in adapted)


def test_every_refusal_is_given_at_once_and_nothing_is_written(imported, tmp_path):
    keys = {"rl": "orpo", "neftune_noise_alpha": 5, "lora_r": "many", "plugins": ["my.Plugin"]}
    with pytest.raises(SkerryError) as raised:
        imported([ALPACA], {"type": "jeopardy", "shards": 4}, **keys)
    for key in (*keys, "datasets[0].type", "datasets[0].shards"):
        assert f"\n  {key}: " in str(raised.value)
    assert not (tmp_path / "new").exists()
    with pytest.raises(SkerryError, match=r"`skerry import .*job\.yml --out recipe\.yaml`"):
        load_recipe(tmp_path / "job.yml")
