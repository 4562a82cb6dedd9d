"""`task: dpo`, against TRL's trainer."""

import json

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl
import yaml

from skerry.common.errors import SkerryError
from skerry.learner.data.pairs import PairEncoder
from skerry.learner.weights import fragments
from testbed import tiny
from tests.support import ranked

USER, GOOD, BAD = (
    {"role": "user", "content": "2 + 2?"},
    {"role": "assistant", "content": "4"},
    {"role": "assistant", "content": "Five"},
)
FORMS = {
    "conversational": {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
    "implicit prompt": {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    "prompt repeated": {"prompt": "2 + 2?", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
    "strings": {"prompt": "2 + 2?", "chosen": "4", "rejected": "Five"},
    "alpaca": {"instruction": "2 + 2?", "input": "", "chosen": "4", "rejected": "Five"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "2 + 2?"}],
        "chosen": {"from": "gpt", "value": "4"},
        "rejected": {"from": "gpt", "value": "Five"},
    },
    "ms-swift": {"messages": [USER, GOOD], "rejected_response": "Five"},
    "ms-swift's columns": {"query": "2 + 2?", "response": "4", "rejected_response": "Five"},
    "openai": {
        "input": {"messages": [USER]},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "wrapped": {
        "chosen": json.dumps({"messages": [USER, GOOD]}),
        "rejected": {"messages": [USER, BAD]},
    },
    "saved apart": {
        "chosen": [USER | {"id": 1}, GOOD],
        "rejected": [USER | {"content": "2 + 2? "}, BAD],
    },
    "lists of one": {"prompt": "2 + 2?", "chosen": ["4"], "rejected": ["Five"]},
    "framed already": {
        "prompt": "<|im_start|>user\n2 + 2?<|im_end|>\n<|im_start|>assistant\n",
        "chosen": "4<|im_end|>\n",
        "rejected": "Five<|im_end|>\n",
    },
}


@pytest.fixture
def recipe(tmp_path, model):
    def write(rows):
        data = {"path": str(tiny.write_jsonl(tmp_path / "pairs.jsonl", rows))}
        sections = {"task": "dpo", "model": {"name": str(model)}, "data": data}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(sections))
        return tmp_path / "recipe.yaml"

    return write


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair(recipe, form):
    job = ranked.load(recipe([FORMS[form]]))
    texts = [
        job.task.data.tokenizer.decode(it.input_ids) for it in job.dataset.example(0, None).sides
    ]
    opening = "<|im_start|>user\n2 + 2?<|im_end|>\n<|im_start|>assistant\n"
    assert texts == [f"{opening}{it}<|im_end|>\n" for it in ("4", "Five")]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (tiny.sums(1)[0], "chosen and rejected"),
        (FORMS["strings"] | {"rejected": "4"}, "the same"),
        (FORMS["strings"] | {"chosen": ["4", "Four"]}, "chosen is a list"),
        (FORMS["strings"] | {"chosen": {"text": "4", "score": 9}}, "chosen is an object"),
        ({"prompt": "", "chosen": "It is oak.", "rejected": "It is elm."}, "an empty question"),
        ({"chosen": "An oak.", "rejected": "A cat."}, "an empty question"),
        ({"ask": "In Peru?", "chosen": "It is Lima.", "rejected": "It is Quito."}, "column ask"),
        (
            {"prompt": "Add.", "chosen": [USER, GOOD], "rejected": [USER | {"content": "3?"}, BAD]},
            "the same context",
        ),
    ],
)
def test_rows_with_no_preference_are_refused(recipe, row, reason):
    with pytest.raises(SkerryError, match=reason):
        ranked.load(recipe([row]))


@pytest.mark.parametrize("prompt", ["Is it high?", [USER | {"content": "Is it high?"}]])
def test_the_prompt_stays_when_both_answers_begin_alike(recipe, prompt):
    shared = [GOOD | {"content": "Let me look."}, {"role": "tool", "content": "high"}]
    job = ranked.load(
        recipe([{"prompt": prompt, "chosen": [*shared, GOOD], "rejected": [*shared, BAD]}])
    )
    tokenizer = job.task.data.tokenizer
    for side, answer in zip(job.dataset.example(0, None).sides, ("4", "Five"), strict=True):
        assert tokenizer.decode(side.input_ids).startswith("<|im_start|>user\nIs it high?")
        assert tiny.targets(tokenizer, side) == [f"{answer}<|im_end|>\n"]


def test_a_token_that_reaches_from_the_prompt_into_one_answer_is_trained_on_both_sides():
    vocabulary = {token: at for at, token in enumerate([*"aA:=<1", "=<"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("=", "<")]))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    chosen, rejected = ({"prompt": "A:=", "completion": answer} for answer in ("1", "<1"))
    pair = PairEncoder(tokenizer, 9, pairs_are_chat=False).encode(chosen | {"rejected": rejected})
    assert [tiny.targets(tokenizer, side) for side in pair.sides] == [["=1"], ["=<1"]]


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("is_chat", [True, False])
def test_the_loss_and_its_gradient_are_trls(recipe, model, tmp_path, method, is_chat):
    rows = tiny.pairs(5)
    if is_chat:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        rows = [{k: [{"role": roles[k], "content": v}] for k, v in it.items()} for it in rows]
    flags = f"tuning.method={method}", "dpo.beta=0.3", "train.micro_batch_size=2"
    job = ranked.load(recipe(rows), *flags, *["data.chat_template=none"] * (not is_chat))
    load, ours = transformers.AutoModelForCausalLM.from_pretrained, job.objective.model
    lora = {"peft_config": job.placed.model.peft_config["default"]} if method == "lora" else {}
    trainer = trl.DPOTrainer(
        load(model),
        None if lora else load(model),
        trl.DPOConfig(str(tmp_path / "trl"), beta=0.3, bf16=False, use_cpu=True),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        **lora,
    )
    theirs = [it for it in trainer.model.parameters() if it.requires_grad]
    pairs = list(zip(fragments.trainable(ours).values(), theirs, strict=True))
    for mine, other in pairs:
        other.data.copy_(mine.data.add_(0.02 * torch.randn_like(mine)))
    trainer.model.train()
    expected = trainer.compute_loss(
        trainer.model, trainer.data_collator(list(trainer.train_dataset))
    )
    expected.backward()
    examples = [job.dataset.example(it, None) for it in range(5)]
    assert job.passes.run(examples, 1 / 5).item() == pytest.approx(expected.item(), rel=1e-4)
    assert abs(expected.item() - 0.693) > 0.01
    for mine, other in pairs:
        torch.testing.assert_close(mine.grad, other.grad, atol=1e-4, rtol=1e-3)
    logged = [trainer._metrics["train"][f"rewards/{it}"][-1] for it in ("accuracies", "margins")]
    assert [it / 5 for it in job.passes.score(examples)[1:]] == pytest.approx(logged, rel=1e-3)
