"""The suite's table and plots. A peer is taken in its best configuration for each row."""

from matplotlib.figure import Figure

from skerry.cli.plan.forecast import Setting, forecast
from skerry.common.config.recipe import Recipe
from skerry.learner.device.sizing import ModelSize
from .peers import PARAMETERS


def _best(cases, system, key, pick=min):
    return pick(result[key] for name, result in cases.items() if name.startswith(system))


def _rows(results):
    """Each is the measure, the figure and the details."""
    slow = results["slow_link"]
    peer = {way: _best(slow, "torchft", way) for way in ("up", "down")}
    for codec, ways in (("default", peer), ("int4", peer), ("int2", peer), ("sparse", ["up"])):
        own = slow[f"Skerry, {codec}"]
        detail = f"{own['up']:.3f} up and {own['down']:.3f} down, against {peer['up']:.2f}"
        ratio = min(peer[way] / own[way] for way in ways)
        yield f"Times fewer bytes than torchft, {codec}", ratio, detail
    blocking = "blocked_time", "blocked_seconds"
    for part, key, own, measure in (
        (*blocking, "Skerry, default", "Times less blocking of training than torchft"),
        (*blocking, "Skerry, int4", "The same with int4"),
        ("serial_sync", "sync_seconds", "Skerry", "Times faster than torchft's sync on loopback"),
    ):
        ours, theirs = (_best(results[part], it, key) for it in (own, "torchft"))
        yield measure, theirs / ours, f"{ours:.3f} s against {theirs:.3f} s"
    ours = slow["Skerry, default"]["steps_per_second"]
    for system in ("no syncer", "torchft", "DDP"):
        theirs = _best(slow, system, "steps_per_second", max)
        detail = f"{ours:.2f} steps a second against {theirs:.2f}"
        yield f"Speed at 100 Mbit/s, over that with {system}", ours / theirs, detail
    one, every = (results["kernels"][it]["memcpys_per_round"] for it in ("one core", "all cores"))
    yield "Memcpys in a round of 4 learners, one core", one, f"{every} on all cores"
    for way in ("up", "down"):
        one, eight = (results["long_link"][f"channels {n}"][way] for n in (1, 8))
        first, second, single = (it["megabits"] / 1000 for it in (*eight, one[1]))
        detail = f"{first:.2f} in the first transfer, {single:.2f} with one channel"
        yield f"Share of 1 Gbit/s at 100 ms, {way}", second, detail
    for name, it in results["size"].items():
        detail = f"{it['peak_bytes'] / 1e9:.2f} GB of {it['allowed_bytes'] / 1e9:.2f}"
        share = it["peak_bytes"] / it["allowed_bytes"]
        yield f"Syncer's peak memory over its allowance, {name}", share, detail
    small, large = results["size"].values()
    detail = f"{large['sync_seconds']:.2f} s a sync against {small['sync_seconds']:.2f} s"
    yield "Time, 500M over 50M", large["sync_seconds"] / small["sync_seconds"], detail
    yield "Memory, 500M over 50M", large["peak_bytes"] / small["peak_bytes"], ""
    few, many = (1000 * it["cpu_seconds_per_sync"] for it in results["fleet"].values())
    detail = f"{many:.0f} ms of processor time a sync against {few:.0f}"
    yield "Syncer's cost for each learner, 128 over 8", many / few, detail
    for name, it in results["goodput"].items():
        detail = f"{it['failures_per_hour']:.0f} kills an hour, {it['lost_work']:.1%} lost work"
        yield f"Goodput, {name}", it["goodput"], detail


def _checks_of_plan(results):
    def planned(parameters, learners, codec="int4"):
        recipe = Recipe(task="custom", train={"max_tokens": 1}, sync={"codec": codec})
        return forecast(recipe, ModelSize(parameters), None, Setting(learners, step_seconds=0.25))

    for learners, it in results["memory"].items():
        memory = planned(500_000_000, int(learners) + 1).head_memory_bytes
        yield (
            f"Head memory at 500M with {learners} learners, GB",
            memory / 1e9,
            it["peak_bytes"] / 1e9,
        )
    for codec in ("int4", "int2", "sparse"):
        size = planned(PARAMETERS, 2, codec).bytes_up_per_sync / 1e6
        sent = results["slow_link"][f"Skerry, {codec}"]["up"] * PARAMETERS / 1e6
        yield f"One sync upward in {codec}, MB", size, sent
    for codec, it in results["shortest_interval"].items():
        steps = planned(PARAMETERS, 2, codec).shortest_interval_steps
        yield f"Shortest interval at 100 Mbit/s in {codec}, steps", steps, it["interval"]


def write(folder, results):
    lines = ["| Measure | Figure | Details |", "|---|---|---|"]
    lines += ["| {} | {:.3g} | {} |".format(*row) for row in _rows(results)]
    lines += ["", "| `skerry plan` | Predicted | Measured |", "|---|---|---|"]
    lines += ["| {} | {:.3g} | {:.3g} |".format(*row) for row in _checks_of_plan(results)]
    (folder / "table.md").write_text(table := "\n".join(lines) + "\n")
    _plot(folder / "speed.png", results)
    return table


def _plot(path, results):
    slow = results["slow_link"]
    syncing = {name: it for name, it in slow.items() if name.startswith(("Skerry", "torchft"))}
    panels = (
        ("Bytes sent for each parameter in a sync", syncing, "up"),
        ("Steps a second at 100 Mbit/s", slow, "steps_per_second"),
        ("Seconds that a sync blocks training", results["blocked_time"], "blocked_seconds"),
        ("Seconds for a full sync on loopback", results["serial_sync"], "sync_seconds"),
    )
    figure = Figure(figsize=(10, 5), layout="constrained")
    for axis, (title, cases, key) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        colours = ["#1f6f8b" if name.startswith("Skerry") else "#b8c2c8" for name in cases]
        bars = axis.barh(list(cases), [it[key] for it in cases.values()], color=colours)
        axis.bar_label(bars, fmt="%.3g", padding=3)
        axis.set_title(title, fontsize=10)
        axis.spines[["top", "right"]].set_visible(False)
        axis.invert_yaxis()
    figure.savefig(path, dpi=100)
