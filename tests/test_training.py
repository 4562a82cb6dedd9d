"""The loop against a plain one, on every way of splitting a step."""

import json
import math
from pathlib import Path

import peft
import pytest
import ranked
import tiny
import torch
import transformers
import yaml
from harness import call, torchrun
from hypothesis import given
from hypothesis import strategies as st

from skerry.common.errors import SkerryError
from skerry.common.recipe import Recipe
from skerry.learner import memory, probe, schedule, weights
from skerry.learner.admission import _warn_of_batch_statistics
from skerry.learner.gauge import Gauge
from skerry.learner.memory import Footprint
from skerry.learner.order import RowOrder
from skerry.learner.plan import Plan

ROWS, BATCH, LR = 21, 5, 1e-3
FULL, FSDP, ONE, TWO = (
    "tuning.method=full",
    "train.shard=fsdp",
    "train.micro_batch_size=1",
    "train.micro_batch_size=2",
)
CHECKPOINTED, PACKED = "train.gradient_checkpointing=true", "data.packing=true"
TWO_RANKS = {
    "lora ddp": ([], None),
    "lora fsdp": ([FSDP, ONE, CHECKPOINTED], None),
    "full ddp": ([FULL, TWO], None),
    "full fsdp": ([FULL, FSDP, TWO], None),
    "full fsdp packed": ([FULL, FSDP, PACKED], None),
    **{
        f"full {shard} out of memory in {phase}": ([FULL, f"train.shard={shard}", TWO], phase)
        for shard in ("ddp", "fsdp")
        for phase in ("forward", "backward")
    },
}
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
    tiny.write_jsonl(folder / "train.jsonl", rows)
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
    [[], [ONE], [TWO, CHECKPOINTED], [PACKED], [PACKED, "model.attn_implementation=eager"]],
    ids=str,
)
def test_one_rank_matches_a_plain_loop(recipe, plain, method, flags):
    assert_matches(ranked.train(recipe, f"tuning.method={method}", *flags), plain[method])


@pytest.fixture(scope="module")
def two_ranks(recipe):
    out, cases = recipe.with_name("results.pt"), json.dumps(TWO_RANKS | FROM_SCRATCH)
    cache = {"SKERRY_CACHE": str(recipe.with_name("cache"))}
    call(*torchrun(2), Path(ranked.__file__), recipe, out, cases, env=cache, timeout=400)
    return torch.load(out, weights_only=True)


def test_two_ranks_match_a_plain_loop_even_when_one_runs_out_of_memory(two_ranks, plain, subtests):
    for case, (_, fault) in TWO_RANKS.items():
        with subtests.test(case):
            method, result = case.split()[0], two_ranks[case]
            assert_matches(result, plain[method])
            assert result["held_out"] == pytest.approx(
                two_ranks[f"{method} ddp"]["held_out"], rel=1e-4
            )
            assert not fault or result["micro_batch_sizes"] == [1, 1]
    assert two_ranks["lora fsdp"]["local_values"] < 0.52 * two_ranks["lora ddp"]["local_values"]
    assert "lm_head.weight" not in two_ranks["full fsdp"]["weights"], "a tied tensor appears once"
    assert two_ranks["scratch"]["losses"][-1] < 0.9 * two_ranks["scratch"]["losses"][0] < 6
    assert two_ranks["rounds"]


def test_names_agree_under_every_wrapper(recipe):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = ranked.load(recipe).objective.model
    names = list(weights.trainable(model))
    assert (
        list(weights.trainable(ranked.load(recipe, "train.compile=true").objective.model)) == names
    )
    layers = model.base_model.model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
    assert list(weights.trainable(torch.compile(model))) == names


class Scripted(Gauge):
    """A device of 1,000 bytes, of which each row of a pass takes 70."""

    can_probe = True
    largest = retried = 0

    def capacity(self):
        return 1000

    def peak(self):
        return 70 * self.largest

    def release(self):
        self.largest = 0

    def retries(self):
        return self.retried

    def watch(self, model):
        def before_forward(_module, inputs):
            self.largest = max(self.largest, len(inputs[0]))
            if self.peak() > 1000:
                raise torch.OutOfMemoryError("injected")

        model.get_input_embeddings().register_forward_pre_hook(before_forward)


def test_the_probe_finds_an_odd_size_and_leaves_no_trace(recipe):
    gauge = Scripted(torch.device("cpu"))
    job = ranked.load(recipe, ONE, "train.batch_size=40", "tuning.dropout=0.5", gauge=gauge)
    gauge.watch(job.objective.model)
    automatic = job.recipe.model_copy(
        update={"train": job.recipe.train.model_copy(update={"micro_batch_size": "auto"})}
    )
    before, random = ranked.whole_weights(job.objective.model), torch.get_rng_state()
    assert probe.micro_batch_size(automatic, job.gradients, length=16, reserved=0) == 11
    assert probe.micro_batch_size(automatic, job.gradients, length=16, reserved=300) == 7
    torch.testing.assert_close(ranked.whole_weights(job.objective.model), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random) and not job.optimizer.state
    assert all(parameter.grad is None for parameter in job.objective.model.parameters())


def test_thrashing_shrinks_the_micro_batch_and_one_row_too_many_is_an_error(recipe):
    gauge = Scripted(torch.device("cpu"))
    job = ranked.load(recipe, "train.micro_batch_size=4", gauge=gauge)
    examples = [job.objective.filler(8)] * 4
    for _ in range(3):
        gauge.retried += 1
        job.gradients.compute(examples)
    assert job.gradients.micro_batch_size == 3
    gauge.watch(job.objective.model)
    gauge.peak = lambda: 2000
    with pytest.raises(SkerryError, match="One row does not fit"):
        job.gradients.compute(examples)


def test_a_step_without_targets_moves_nothing(recipe):
    assert ranked.load(recipe).gradients.compute([]) is None


@given(st.integers(0, 300), st.integers(1, 300))
def test_the_search_finds_the_largest_size_in_few_tries(largest, limit):
    tried = []
    assert memory.largest_fitting(lambda n: tried.append(n) or n <= largest, limit) == min(
        largest, limit
    )
    assert len(tried) <= 18 and max(tried) <= max(1, 2 * largest)


def test_sharding_and_the_anchors_place_go_by_memory():
    gb, billion = 10**9, 10**9
    lora_7b = Footprint(40 * 10**6, 14 * gb, 80 * gb, ranks=8)
    lora_70b = Footprint(200 * 10**6, 140 * gb, 80 * gb, ranks=8)
    full_7b, on_two = (Footprint(7 * billion, 0, 80 * gb, ranks) for ranks in (8, 2))
    assert [memory.should_shard("auto", it) for it in (lora_7b, lora_70b, full_7b)] == [
        False,
        True,
        True,
    ]
    assert memory.should_shard("fsdp", lora_7b) and not memory.should_shard("ddp", full_7b)
    assert not memory.should_shard("fsdp", Footprint(1, 0, 1, ranks=1))
    assert [memory.should_offload_anchor("auto", it, True) for it in (full_7b, on_two)] == [
        False,
        True,
    ]
    assert memory.should_offload_anchor("cpu", lora_7b, False)
    assert not memory.should_offload_anchor("device", on_two, True)
    assert memory.can_defer_reduction(lora_70b) and not memory.can_defer_reduction(full_7b)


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
