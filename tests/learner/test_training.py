"""The loop against a plain one, on every way of splitting a step."""

import json
import math
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.core.plan import Plan
from skerry.learner.core.rows import RowOrder
from skerry.learner.device.precision import compute_dtype
from skerry.learner.fleet import schedule
from skerry.learner.fleet.joining import _warn_of_batch_statistics
from skerry.learner.tasks.language import models
from skerry.learner.weights import fragments
from testbed import tiny
from testbed.harness import call, torchrun
from tests.support import ranked

ROWS, BATCH, LR = 21, 5, 1e-3
FULL, FSDP, ONE, TWO = (
    "tuning.method=full",
    "train.shard=fsdp",
    "train.micro_batch_size=1",
    "train.micro_batch_size=2",
)
CHECKPOINTED, PACKED = "train.gradient_checkpointing=true", "data.packing=true"
PADDED = "data.packing=false"
TWO_RANKS = {
    "lora ddp": ([], None),
    "lora fsdp": ([FSDP, ONE, CHECKPOINTED], None),
    "full ddp": ([FULL, TWO], None),
    "full fsdp": ([FULL, FSDP, TWO], None),
    "full fsdp packed": ([FULL, FSDP, PACKED], None),
    "full fsdp padded": ([FULL, FSDP, PADDED], None),
    **{
        f"full {shard} out of memory in {fault}": ([FULL, f"train.shard={shard}", TWO], fault)
        for shard in ("ddp", "fsdp")
        # Sharded ranks vote in their first step, and from their second on they do not.
        for fault in (("forward", 1), ("forward", 4), ("backward", 3), ("scoring", 1))
    },
}
IN_16_BITS = {
    "full fsdp bfloat16": ([FULL, FSDP, TWO, "model.dtype=bfloat16"], None),
    "full fsdp float16": ([FULL, FSDP, TWO, "model.dtype=float16"], None),
    "lora ddp float16": (["model.dtype=float16"], None),
}
UNUSED = {
    f"unused {dtype}": ([FULL, FSDP, ONE, f"model.dtype={dtype}"], "unused")
    for dtype in ("float32", "bfloat16")
}
MUON = FULL, "train.optimizer=muon"
WITH_MUON = {f"muon {it}": ([*MUON, f"train.shard={it}"], None) for it in ("ddp", "fsdp")}
DPO = "task=dpo", "data.columns={prompt: prompt, chosen: completion, rejected: 'no'}"
LIKE_ONE_RANK = {
    "8 bits": [FULL, "train.optimizer=adamw_8bit"],
    "dora": ["tuning.dora=true", "eval.prompts=[a, bc]", "eval.max_new_tokens=3"],
    "dpo lora": [*DPO, TWO],
    "dpo full": [*DPO, FULL],
}
SHARDED = {case: ([*flags, FSDP], None) for case, flags in LIKE_ONE_RANK.items()}
FROM_SCRATCH = {"scratch": ([FULL, FSDP, "model.init=random", "train.lr=0.01"], None)}


@pytest.fixture(scope="module")
def rows():
    """Answers of 1 to 100 tokens. The last step has one row, so one rank has none."""
    return [{"prompt": f"{n}?", "completion": "x" * [1, 100, 7][n % 3]} for n in range(ROWS)]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, model, rows):
    folder = tmp_path_factory.mktemp("training")
    train = {"lr": LR, "batch_size": BATCH, "warmup": 0, "weight_decay": 0.1}
    sections = tiny.sections(folder, model, train=train)
    for name, own in {"train.jsonl": rows, "test.jsonl": tiny.sums(32, seed=1)}.items():
        tiny.write_jsonl(folder / name, [it | {"no": "No."} for it in own])
    (folder / "recipe.yaml").write_text(yaml.safe_dump(sections))
    return folder / "recipe.yaml"


@pytest.fixture(scope="module")
def plain(model, rows):
    """A transformers and peft loop that shares nothing with Skerry but the order of the rows."""

    def train(method):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        network = transformers.AutoModelForCausalLM.from_pretrained(model)
        torch.manual_seed(0)
        if method == "lora":
            config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
            network = peft.get_peft_model(network, config)
        named = {name: it for name, it in network.named_parameters() if it.requires_grad}
        groups = [{"params": [it], "weight_decay": 0.1 * (it.ndim > 1)} for it in named.values()]
        optimizer, losses = torch.optim.AdamW(groups), []
        order = RowOrder(ROWS, 0).indexes(((0, ROWS),))
        for start in range(0, ROWS, BATCH):
            batch = [rows[index] for index in order[start : start + BATCH]]
            prompts = [
                f"<|im_start|>user\n{it['prompt']}<|im_end|>\n<|im_start|>assistant\n"
                for it in batch
            ]
            texts = [
                f"{p}{it['completion']}<|im_end|>\n" for p, it in zip(prompts, batch, strict=True)
            ]
            inputs = tokenizer(texts, padding=True, return_tensors="pt")
            labels = torch.full_like(inputs.input_ids, -100)
            for index, prompt in enumerate(prompts):
                span = slice(
                    len(tokenizer(prompt).input_ids), inputs.attention_mask[index].sum() - 1
                )
                labels[index, span] = inputs.input_ids[index, span]
            for group in optimizer.param_groups:
                group["lr"] = LR * (1 + math.cos(math.pi * (start + len(batch) / 2) / ROWS)) / 2
            loss = network(**inputs, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
            optimizer.step(), optimizer.zero_grad()
            losses.append(loss.item())
        return losses, {name: it.detach() for name, it in named.items()}

    return {method: train(method) for method in ("lora", "full")}


def assert_matches(result, expected):
    assert result["losses"] == pytest.approx(expected[0], rel=1e-5)
    torch.testing.assert_close(result["weights"], expected[1], atol=2e-5, rtol=0)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    "flags",
    [
        [],
        [ONE],
        [TWO, CHECKPOINTED],
        [PADDED],
        [PACKED, ONE],
        [PACKED, "model.attn_implementation=eager"],
        ["model.attn_implementation=flash_attention_2"],
    ],
    ids=str,
)
def test_one_rank_matches_a_plain_loop(recipe, plain, method, flags):
    assert_matches(ranked.train(recipe, f"tuning.method={method}", *flags), plain[method])


@pytest.fixture(scope="module")
def two_ranks(recipe):
    out, cases = (
        recipe.with_name("results.pt"),
        json.dumps(TWO_RANKS | FROM_SCRATCH | IN_16_BITS | UNUSED | WITH_MUON | SHARDED),
    )
    cache = {"SKERRY_CACHE": str(recipe.with_name("cache"))}
    call(*torchrun(2), Path(ranked.__file__), recipe, out, cases, env=cache, timeout=400)
    return torch.load(out, weights_only=True)


@pytest.mark.process
def test_two_ranks_match_a_plain_loop_even_when_one_runs_out_of_memory(
    two_ranks, plain, subtests, recipe
):
    for case, (_, fault) in TWO_RANKS.items():
        with subtests.test(case):
            method, result = case.split()[0], two_ranks[case]
            assert_matches(result, plain[method])
            assert result["held_out"] == pytest.approx(
                two_ranks[f"{method} ddp"]["held_out"], rel=1e-4
            )
            first, second = result["token_limits"]
            assert not fault or 0 < first == second
    assert two_ranks["lora fsdp"]["local_values"] < 0.52 * two_ranks["lora ddp"]["local_values"]
    assert "lm_head.weight" not in two_ranks["full fsdp"]["weights"], "a tied tensor appears once"
    assert two_ranks["scratch"]["losses"][-1] < 0.9 * two_ranks["scratch"]["losses"][0] < 6
    assert two_ranks["ddp join"] == [1, 1] and max(two_ranks["fsdp join"]) < 0.65
    # In one test, since each worker that took one would start the ranks again.
    check_16_bits_and_unused_weights(two_ranks, plain)
    alone = ranked.train(recipe, *MUON)
    for case in WITH_MUON:
        assert two_ranks[case]["losses"] == pytest.approx(alone["losses"], rel=1e-3)
        torch.testing.assert_close(two_ranks[case]["weights"], alone["weights"], atol=LR, rtol=0)
    check_that_sums_overlap_the_backward_pass_and_shards_do_not_vote(two_ranks)
    for case, flags in LIKE_ONE_RANK.items():
        alone = ranked.train(recipe, *flags)
        assert two_ranks[case]["losses"] == pytest.approx(alone["losses"], rel=2e-3), case
        assert two_ranks[case]["held_out"] == pytest.approx(alone["held_out"], rel=2e-3), case


def assert_near(result, expected):
    """AdamW magnifies rounding where a gradient is near zero, so weights count as a whole."""
    assert result["losses"] == pytest.approx(expected[0], rel=0.01)
    assert result["losses"] != pytest.approx(expected[0], rel=1e-7)
    assert {it.dtype for it in result["weights"].values()} == {torch.float32}
    gaps = torch.cat([(it - expected[1][name]).view(-1) for name, it in result["weights"].items()])
    assert gaps.abs().mean() < 0.1 * LR


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_stay_near_a_plain_loop(recipe, plain, method, dtype):
    assert_near(
        ranked.train(recipe, f"tuning.method={method}", f"model.dtype={dtype}"), plain[method]
    )


def check_16_bits_and_unused_weights(two_ranks, plain):
    for case in IN_16_BITS:
        assert_near(two_ranks[case], plain[case.split()[0]])
    exact = two_ranks["unused float32"]
    assert_near(two_ranks["unused bfloat16"], (exact["losses"], exact["weights"]))


def check_that_sums_overlap_the_backward_pass_and_shards_do_not_vote(two_ranks):
    seen = two_ranks["ddp collectives"]
    first_pass, last_pass = (at for at, it in enumerate(seen) if it == "first layer")
    assert first_pass < seen.index("gradients") < last_pass
    assert seen.count("vote") == 3
    assert two_ranks["fsdp collectives"] == [*["vote"] * 2, *["first layer"] * 2, *["vote"] * 2]


def test_a_step_that_overflows_float16_is_taken_again(recipe):
    exact, half = (ranked.load(recipe, FULL, f"model.dtype={it}") for it in ("float32", "float16"))
    half.gradients.scale.value = 2.0**30
    losses = [job.gradients.compute([job.dataset[0], job.dataset[1]]) for job in (exact, half)]
    assert (
        losses[1] == pytest.approx(losses[0], rel=1e-2) and 1 < half.gradients.scale.value < 2**24
    )
    grads = [job.placed.strategy.local_gradients() for job in (half, exact)]
    torch.testing.assert_close(*grads, atol=2e-3, rtol=0)
    models.layers(half.objective.model)[0].mlp.up_proj.weight.data *= 1e6
    with pytest.raises(SkerryError, match=r"overflow float16\. Set model\.dtype: float32"):
        half.gradients.compute([half.dataset[0]])


def test_a_card_without_bfloat16_gets_float16(monkeypatch):
    recipe, card = Recipe(model={"name": "m"}, data={"path": "d"}), torch.device("cuda")
    for has_bf16, dtype in ((True, torch.bfloat16), (False, torch.float16)):
        monkeypatch.setattr(
            torch.cuda,
            "is_bf16_supported",
            lambda including_emulation, it=has_bf16: it or including_emulation,
        )
        assert compute_dtype(recipe, card) == dtype


def test_names_agree_under_every_wrapper(recipe):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = ranked.load(recipe).objective.model
    names = list(fragments.trainable(model))
    assert (
        list(fragments.trainable(ranked.load(recipe, "train.compile=true").objective.model))
        == names
    )
    layers = model.base_model.model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
    assert list(fragments.trainable(torch.compile(model))) == names


def test_a_step_without_targets_moves_nothing(recipe):
    assert ranked.load(recipe).gradients.compute([]) is None


def test_a_late_joiner_has_the_fleets_rate_and_ramps_up_to_it():
    recipe = Recipe(model={"name": "m"}, data={"path": "d"}, train={"lr": 1.0, "warmup": 0.1})
    assert [schedule.learning_rate(recipe, p) for p in (0.05, 0.1, 0.55, 1)] == pytest.approx(
        [0.5, 1, 0.5, 0]
    )
    late, plan = schedule.Schedule(recipe), Plan(progress=0.55, lr_scale=2.0, is_late=True)
    rates = [late.next(plan, is_cold=step == 0) for step in range(10)]
    assert rates == pytest.approx([min(1, step / 8) for step in range(1, 11)])
    assert schedule.Schedule(recipe).next(Plan(progress=0.55), is_cold=True) == pytest.approx(0.5)


def test_batch_norm_gets_a_warning():
    with pytest.warns(UserWarning, match="1 is a BatchNorm.*neither merged nor exported"):
        _warn_of_batch_statistics(
            torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        )


def test_muon_takes_the_hidden_matrices_and_its_state_is_cleared_with_the_rest(recipe):
    job = ranked.load(recipe, *MUON)
    job.gradients.compute([job.objective.filler(8)])
    job.optimizer.step()
    for name, parameter in job.objective.model.named_parameters():
        assert ("momentum_buffer" in job.optimizer.state[parameter]) == ("_proj" in name)
        assert ("exp_avg" in job.optimizer.state[parameter]) != ("_proj" in name)
    job.optimizer.state.clear()
    for group in job.optimizer.param_groups:
        group["lr"] = 0.0
    before = ranked.whole_weights(job.objective.model)
    job.optimizer.step()
    torch.testing.assert_close(ranked.whole_weights(job.objective.model), before, atol=0, rtol=0)
    assert job.optimizer.state[job.objective.model.lm_head.weight]["step"] == 1
