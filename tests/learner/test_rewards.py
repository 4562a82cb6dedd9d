"""Rewards: built in, misbehaving, and as figures of every language task."""

import json

import pytest
import yaml

from skerry.cli.local import results
from skerry.common.config.pinning import local_inputs, new_run, with_inputs_beside
from skerry.common.config.recipe_file import load_recipe
from skerry.common.config.recipe_sections import Reward
from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from skerry.learner.tasks.language.rewards import built_in
from skerry.learner.tasks.language.rewards.scorer import Answer
from skerry.learner.tasks.registry import task_for
from skerry.learner.weights import fragments
from testbed import tiny
from tests.support import ranked

OWN = """
import os, time
from neighbour import TWO

def moody(completions, mood, **_):
    if mood[0] == "raises": raise KeyError("oops")
    if mood[0] == "hangs": time.sleep(999)
    if mood[0] == "exits": os._exit(1)
    return {"nan": [float("nan")], "short": [], "abstains": [None]}.get(mood[0], [TWO])

async def later(completion_ids):
    return [len(ids) for ids in completion_ids]

def reward(prompts, completions, trainer_state, log_metric, **_):
    log_metric("x", trainer_state.global_step)
    return [float(isinstance(prompts[0], list) and completions[0][0]["role"] == "assistant")]
"""
USER = {"role": "user", "content": "2 + 2?"}


@pytest.fixture
def recipe(tmp_path, model):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "neighbour.py").write_text("TWO = 2")

    def write(rows, rewards, task="grpo", **sections):
        data = {"path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows).name}
        document = {"task": task, "model": {"name": str(model)}, "data": data, "rewards": rewards}
        document |= {"grpo": {"max_new_tokens": 8}} if task == "grpo" else {}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(document | sections))
        return tmp_path / "recipe.yaml"

    return write


def task_of(path, *overrides, trust=True):
    return task_for(RunInputs(new_run("fleet", load_recipe(path, overrides)), None, None, trust))


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact_match", "Lima", [" Lima\n", "<think>Quito?</think>Lima"], ["lima", "It is Lima"]),
        ("exact_match", 7.0, ["7"], ["7.5", ""]),
        ("exact_match", ["a", "b"], ["a", "b"], ["ab"]),
        ({"name": "exact_match", "pattern": "<a>(.*?)</a>"}, "4", ["<a>3</a><a>4</a>"], ["4"]),
        ("last_number", "9 * 2 = 18\n#### 1,018", ["So $1018.00.", "1,018"], ["1018 or 3", "No."]),
        ("last_number", -3, ["x = -3", "\u22123", "-$3"], ["5-3", "3"]),
        ("last_number", 0, ["0", "0.0"], ["None"]),
        ({"name": "regex", "pattern": r"^\d+$"}, None, ["12"], ["12 a"]),
    ],
)
def test_the_built_in_rewards(reward, answer, right, wrong):
    found = built_in.score(Reward.model_validate(reward), right + wrong, {"answer": [answer]})
    assert found == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize("answer", ["1234,5", "1\xa0234", "1.234,5", "3/4", "1.2E+01", "4:30"])
def test_a_right_answer_is_not_taken_for_its_last_digits(answer):
    with pytest.raises(ValueError, match="not one plain number"):
        built_in.score(Reward(name="last_number"), ["5"], {"answer": [answer]})


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": "2 + 2?", "answer": 4}, "2 + 2?", 4),
        ({"Question": "2 + 2?", "Solution": "4"}, "2 + 2?", "4"),
        (
            {"problem": "2 + 2?", "notes": "Any child of five can do this in its head."},
            "2 + 2?",
            None,
        ),
        ({"prompt": [USER], "ground_truth": 0}, [USER], 0),
        ({"messages": [USER, {"role": "assistant", "content": "4"}]}, [USER], "4"),
        ({"conversations": [{"from": "human", "value": "2 + 2?"}]}, [USER], None),
    ],
)
def test_every_form_of_a_prompt_is_the_same_question(recipe, row, prompt, answer):
    task = task_of(recipe([row], "exact_match"))
    question = task.training_rows().example(0, 0)
    text = task.data.tokenizer.decode(question.input_ids)
    assert text == "<|im_start|>user\n2 + 2?<|im_end|>\n<|im_start|>assistant\n"
    assert (question.prompt, question.columns.get("answer")) == (prompt, answer)
    assert row.items() <= question.columns.items()


@pytest.mark.process
def test_a_reward_that_misbehaves_costs_its_group_and_the_next_is_scored(recipe):
    moods = "raises", "hangs", "exits", "nan", "short", "abstains", "fine"
    rewards = [{"name": "own.py:moody", "timeout_seconds": 2, "weight": 3}, "own.py:later"]
    rows = [{"prompt": [USER], "mood": mood} for mood in moods]
    task = task_of(recipe(rows, [*rewards, "own.py:reward"]))
    questions, answer = task.data.questions(7, are_held_out=False), Answer("4", [1, 2])
    *failed, abstained, fine = (task.scorer.score(question, [answer]) for question in questions)
    causes = "'oops' (own.py, line 6)", "over 2 s", "ends its process", "NaN", "for each completion"
    assert all(cause in scores.failure for cause, scores in zip(causes, failed, strict=True))
    assert abstained.values["moody"] == [None]
    assert fine.values == {"moody": [2], "later": [2], "reward_2": [1]}
    figures = task.scorer.figures(questions[3:], [answer] * 4)
    assert (figures["reward"], figures["moody"], figures["reward_failures"]) == (6, 2, 0.5)


@pytest.mark.process
@pytest.mark.parametrize(
    ("rewards", "sections", "reason"),
    [
        ([], {}, "needs rewards"),
        ("exactmatch", {}, "expected exact_match"),
        ("regex", {}, "needs a pattern"),
        ({"name": "regex", "pattern": "("}, {}, "not a regular expression"),
        ({"name": "exact_match", "wieght": 2}, {}, "not a key of a reward"),
        ("gone.py:f", {}, "there is no file"),
        ("own.py:gone", {}, "does not load: AttributeError"),
        ("own.py:moody", {}, "missing 1 required .* 'mood'"),
        ("exact_match", {}, "the row has no answer"),
        ("own.py:later", {"eval": {"metric": "loss"}}, "one of reward, later"),
        ("own.py:later", {"grpo": {"betta": 1}}, "Did you mean grpo.beta"),
        ("own.py:later", {"grpo": {"beta": "high"}}, "grpo.beta cannot be 'high'"),
        ("own.py:later", {"grpo": {"num_generations": 4}}, "set grpo.generations"),
        ("own.py:later", {"grpo": {"use_transformers_continuous_batching": True}}, "in place"),
        ("own.py:later", {"grpo": {}}, "the model takes 256 tokens in all"),
    ],
)
def test_check_refuses_what_cannot_train(recipe, rewards, sections, reason):
    with pytest.raises(SkerryError, match=reason):
        raise task_of(recipe([{"prompt": "?"}], rewards, **sections)).survey(1).refusal


def test_a_users_reward_needs_trust(recipe):
    refusal = task_of(recipe([{"prompt": "?"}], "own.py:later"), trust=False).survey(1).refusal
    assert "--trust-remote-code" in str(refusal)


def test_an_edited_reward_restarts_the_learners_and_a_moved_one_does_not(recipe, tmp_path):
    loaded = load_recipe(recipe([{"prompt": "?"}], "own.py:later", script_files=["neighbour.py"]))
    begun, inputs = new_run("fleet", loaded), local_inputs(loaded)
    for role, files in inputs.items():
        for name, path in files.items():
            (copy := tmp_path / "copies" / role / name).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes())
    names = {role: list(files) for role, files in inputs.items()}
    moved = with_inputs_beside(loaded, names, str(tmp_path / "copies"))
    assert moved.rewards[0].name == f"{tmp_path}/copies/script/own.py:later"
    assert begun.continued_as(new_run("fleet", moved)).terms == begun.terms
    (tmp_path / "own.py").write_text(OWN + "\n")
    assert begun.continued_as(new_run("fleet", loaded)).terms != begun.terms


@pytest.mark.process
@pytest.mark.parametrize(("task", "rows"), [("causal_lm", tiny.sums), ("dpo", tiny.pairs)])
def test_rewards_score_the_answers_of_other_tasks_as_eval_does(recipe, task, rows):
    rewards = ["last_number", {"name": "regex", "pattern": "[a-m]", "weight": 2}]
    path = recipe(rows(200), rewards, task, eval={"max_new_tokens": 6, "metric": "regex"})
    job = ranked.load(path)
    for weight in fragments.trainable(job.objective.model).values():
        weight.data.normal_(std=0.3)  # The untrained model repeats one token.
    found, questions = job.measure(10), job.task.data.questions(10)
    assert all(question.columns["answer"].startswith("It is") for question in questions)
    job.objective.model.save_pretrained(out := path.parent / "out")
    speaker = job.task.speaker(out, None)
    alone = [speaker.answer([USER | {"content": question.text}], 6) for question in questions]
    share = sum(any("a" <= letter <= "m" for letter in text) for text in alone) / 10
    assert 0 < share == pytest.approx(found.figures["regex"])
    assert found.figures["reward"] == pytest.approx(2 * share + found.figures["last_number"])
    scored = results.score(out, results.Scoring(recipe=path))
    assert json.dumps(vars(scored)) and scored.figures == pytest.approx(found.figures, abs=1e-3)
