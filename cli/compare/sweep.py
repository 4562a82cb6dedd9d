"""`skerry compare`: fleets against synchronous training, on the same rows and total batch."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skerry.common import documents
from skerry.common.config.pinning import new_run
from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_file import amend
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.common.goals import LOSS
from . import report
from .arms import Arm
from .trial import BASELINE, Result, Trial, TrialRunner

RESULTS, HALF = "results.jsonl", "half-rows"


@dataclass(frozen=True)
class Sweep:
    recipe: Recipe
    arms: dict[str, Arm]
    seeds: int = 1
    learners: int = 2
    """If the recipe has a batch for each learner, this sets the total batch of every trial."""
    rates: Sequence[float] = ()
    """The baseline tries each on the first seed, and all trials then take the best."""


class Comparison:
    def __init__(self, sweep: Sweep, runner: TrialRunner, earlier: Path | None = None) -> None:
        """`earlier` is another comparison's folder, whose baselines are reused where they fit."""
        if sweep.recipe.kind.has_own_loop or sweep.recipe.train.max_rounds:
            raise SkerryError(
                "compare needs a built-in task, and a budget in epochs, steps or tokens."
            )
        if LOSS not in sweep.recipe.kind.figures:
            raise SkerryError(
                f"compare goes by the held-out loss, which task: {sweep.recipe.task} lacks. Train "
                "each arm with `skerry run`, and set them side by side with `skerry report`."
            )
        self._sweep, self._runner = sweep, runner
        self._run = new_run("fleet", sweep.recipe)
        self._own = _read_results(runner.out)
        if earlier and not (earlier / RESULTS).is_file():
            raise SkerryError(f"--baseline-from: {earlier} has no {RESULTS}.")
        reused = (
            [result for result in _read_results(earlier) if result.arm in (BASELINE, HALF)]
            if earlier
            else []
        )
        self._known = {result.key: result for result in (*reused, *self._own)}
        self._trials(sweep.recipe.peak_lr)  # Refuses a batch that does not divide, before any work.

    def _trial(self, name: str, seed: int, lr: float, *more: str) -> Trial:
        sweep, arm = self._sweep, self._sweep.arms.get(name)
        learners = (arm and arm.learners) or sweep.learners
        overrides = [
            *self._batch_overrides(name, learners if arm else 1),
            f"train.seed={sweep.recipe.train.seed + seed}",
            f"train.lr={lr!r}",
            "eval.every=0",
            "mirror.url=null",
            *(arm.overrides if arm else ()),
            *more,
        ]
        recipe = amend(sweep.recipe, Path(name), overrides)
        return Trial(name, dataclasses.replace(self._run, recipe=recipe), learners, arm)

    def _batch_overrides(self, name: str, learners: int) -> list[str]:
        """Gives a trial of so many learners the total batch that all trials have."""
        if self._sweep.recipe.has_total_batch:
            return []
        total = self._sweep.recipe.batch * self._sweep.learners
        if total % learners:
            raise SkerryError(
                f"The arm {name} cannot share a total batch of {total} among {learners} learners. "
                "Set train.total_batch_size in place of train.batch_size."
            )
        return [f"train.batch_size={total // learners}"]

    def _tuning_trials(self) -> list[Trial]:
        return [
            self._trial(BASELINE, 0, lr) for lr in self._sweep.rates or [self._sweep.recipe.peak_lr]
        ]

    def _on_half(self, lr: float) -> Trial:
        """The baseline on half of the budget, which tells what a gap in loss costs in rows."""
        halves = [
            f"train.{key}={total / 2 if key == 'epochs' else math.ceil(total / 2)}"
            for key, total in self._sweep.recipe.train.budgets.items()
        ]
        return self._trial(HALF, 0, lr, *halves)

    def _trials(self, lr: float) -> list[Trial]:
        names = BASELINE, *self._sweep.arms
        return [self._trial(name, seed, lr) for seed in range(self._sweep.seeds) for name in names]

    def describe(self) -> None:
        tuning = self._tuning_trials()
        done = [self._known[trial.key] for trial in tuning if trial.key in self._known]
        is_settled = len(tuning) in (1, len(done))
        lr = _best(done).lr if done else tuning[0].run.recipe.peak_lr
        for trial in [*tuning, self._on_half(lr), *self._trials(lr)[1:]]:
            recipe, is_sure = trial.run.recipe, is_settled or trial in tuning
            train, learners = recipe.train, trial.learners if trial.arm else 1
            state = "measured" if is_sure and trial.key in self._known else "to run"
            shape = f"{learners} {'on' if recipe.has_total_batch else 'x'} batch {recipe.batch}"
            about = trial.arm.about if trial.arm else "Synchronous"
            rate = f"{train.lr:g}" if is_sure else "best"
            print(f"{trial.name:12} seed {train.seed}  lr {rate:7} {shape:14} {state:9} {about}")

    def run(self) -> None:
        self._require_held_out_rows()
        with RunDir(self._runner.out).locked():
            tuning = [self._result(trial) for trial in self._tuning_trials()]
            results, half = [], self._result(self._on_half(_best(tuning).lr))
            for trial in self._trials(_best(tuning).lr):
                results.append(self._result(trial))
                text = report.write(self._runner.out, results, tuning, half)
        print(f"\n{text}\nThe report and the plot are in {self._runner.out}")

    def _require_held_out_rows(self) -> None:
        data = self._sweep.recipe.data
        if data and data.holdout_rows == 0 and not (data.eval_path or data.eval_split):
            raise SkerryError("compare needs held-out rows: set data.eval_path.")

    def _result(self, trial: Trial) -> Result:
        if trial.key not in self._known:
            train = trial.run.recipe.train
            print(f"== {trial.name}, seed {train.seed}, lr {train.lr:g}", flush=True)
            self._known[trial.key] = self._runner.measure(trial)
        result = dataclasses.replace(self._known[trial.key], arm=trial.name)
        if not any((own.key, own.arm) == (result.key, result.arm) for own in self._own):
            self._own.append(result)
            lines = b"".join(documents.dump(own) + b"\n" for own in self._own)
            documents.replace_file(self._runner.out / RESULTS, lines)
        self._runner.clear(trial)
        return result


def _best(results: Sequence[Result]) -> Result:
    return min(results, key=lambda result: math.inf if result.loss is None else result.loss)


def _read_results(folder: Path) -> list[Result]:
    path = folder / RESULTS
    lines = path.read_bytes().splitlines() if path.exists() else []
    numbered = enumerate(lines, 1)
    return [
        documents.parse(Result, line, f"{path}, line {n},") for n, line in numbered if line.strip()
    ]
