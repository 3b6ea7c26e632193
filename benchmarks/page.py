"""Turns results into the tables of docs/benchmarks.md, and its chart."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from statistics import median

PACKAGES = ["torch", "torchdata", "spdl-core", "grain", "loky", "joblib", "mpire", "pebble"]
CHARTED = ["fashion", "nine", "frames", "jpeg", "uneven", "threads", "submit", "arrays"]
STARTS = {
    "start": ("on Linux; a dataset of 5,000 paths", "start_up.py", "5000"),
    "start-trainer": ("importing transformers; 5,000 paths", "start_up_trainer.py", "5000"),
    # With so small a dataset, stock too starts its workers all at once.
    "start-trainer-small": ("importing transformers; 10 paths", "start_up_trainer.py", "10"),
    "start-wine": ("under Wine; 5,000 paths", "start_up.py", "5000"),
}


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    cores = len(os.sched_getaffinity(0))
    processor = model[1] if model else platform.machine()
    return f"{cores} cores ({processor}), Linux, Python {platform.python_version()}; {versions}."


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(part) for key, part in value.items()}
    if isinstance(value, list):
        return [rounded(part) for part in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def spread(values, form=".3g"):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def megabytes(count):
    return f"{count / 1e6:,.0f}"


def ratios(peers, figure="wall"):
    baseline = median(next(iter(peers.values()))[figure])
    return {name: baseline / median(figures[figure]) for name, figures in peers.items()}


def against_peers(result):
    peers, speed = result["peers"], ratios(result["peers"])
    rows = [
        [
            f"**{name}**" if name.startswith("unstuck") else name,
            f"{speed[name]:.2f}x",
            spread(figures["wall"]),
            f"{median(figures['cpu']):.3g}",
            f"{1000 * median(figures['first']):.0f}",
            megabytes(figures["pss"][0]),
        ]
        for name, figures in peers.items()
    ]
    header = ["", "Speed", "Wall, s", "CPU, s", "First result, ms", "Peak, MB"]
    if all("waiting" in figures for figures in peers.values()):
        header[4] = "Waiting"
        for row, figures in zip(rows, peers.values(), strict=True):
            row[4] = f"{median(figures['waiting']):.0%}"
    return f"### {result['title']}\n\n{table(header, rows)}"


def consumer(result):
    rows = [
        [
            case.split()[1],
            case.split()[0],
            *(spread([1e6 * t for t in f[case]], ",.0f") for f in result.values()),
        ]
        for case in result["unstuck"]
    ]
    header = ["Workers", "The consumer", *(f"{peer}, µs" for peer in result)]
    return f"### The consumer's CPU time for a small batch\n\n{table(header, rows)}"


def auto(result):
    walls = {name.partition("=")[2]: figures["wall"] for name, figures in result["peers"].items()}
    best = min(median(wall) for count, wall in walls.items() if count != "auto")
    rows = [
        [count, spread(wall), f"{median(wall) / best - 1:+.0%}"] for count, wall in walls.items()
    ]
    header = ["num_workers", "Wall, s", "Against the best fixed count"]
    return f'### `"auto"`: {result["title"]}\n\n{table(header, rows)}'


def start(result, where):
    first, later = ratios(result, "first epoch"), ratios(result, "later epoch")
    memory = ratios(result, "memory")
    rows = [
        [
            name,
            f"{spread(figures['first epoch'])}, {first[name]:.1f}x",
            f"{spread(figures['later epoch'])}, {later[name]:.0f}x",
            f"{megabytes(median(figures['memory']))}, {1 / memory[name]:.3f} of torch's",
        ]
        for name, figures in result.items()
    ]
    header = ["", "First epoch, s", "Later epoch, s", "Memory, MB"]
    return f"### First batch with 4 spawned workers, {where}\n\n{table(header, rows)}"


def imports(result):
    rows = [
        [f"`import {name}`", spread([1000 * t for t in f["wall"]])] for name, f in result.items()
    ]
    return f"### Import\n\n{table(['', 'ms'], rows)}"


def watched(result):
    rows = [
        [
            job,
            *(spread(figures["wall"]) for figures in peers.values()),
            f"{ratios(peers)['unstuck run']:.2f}x",
            f"{1 / ratios(peers, 'cpu')['unstuck run']:.2f}",
        ]
        for job, peers in result.items()
    ]
    header = ["", "`python`, s", "`unstuck run`, s", "Speed", "CPU against stock's"]
    return f"### Watching the pools of other packages\n\n{table(header, rows)}"


def shared(result):
    rows = [
        [
            name,
            megabytes(figures["alone"]),
            megabytes(figures["with workers"]),
            f"{figures['with workers'] / figures['alone']:.2f}x",
            f"{1e6 * figures['lookup']:.2g}",
        ]
        for name, figures in result.items()
    ]
    header = ["", "Alone, MB", "With 4 workers, MB", "Growth", "Lookup, µs"]
    return f"### 1.5 million small dicts\n\n{table(header, rows)}"


def scale(result):
    sizes = [
        [name, f"{f['wall']:.2f}", megabytes(f["memory"])]
        for name, f in result.items()
        if "wall" in f
    ]
    run = [
        [name, megabytes(f["memory"]), f["mappings"], f["descriptors"]]
        for name, f in result["long_run"].items()
    ]
    return "\n\n".join(
        [
            "### Scale",
            table(["From 20,000 items, batch 16, 2 workers", "Wall, s", "Memory, MB"], sizes),
            table(["A million batches", "Memory, MB", "Mappings", "Descriptors"], run),
            table(
                ["The executor", "s"], [[name, f"{t:.3f}"] for name, t in result["pools"].items()]
            ),
        ]
    )


def section(name, result):
    if name.startswith("start"):
        return start(result, STARTS[name][0])
    special = {"import": imports, "watched": watched, "shared": shared, "scale": scale}
    special["consumer"] = consumer
    return special.get(name, auto if name.startswith("auto") else against_peers)(result)


def chart(results, path):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "unstuck"})
    names = [name for name in CHARTED if name in results]
    figure, grid = pyplot.subplots(4, 2, figsize=(11, 8), layout="constrained")
    for axes, name in zip(grid.flat, names, strict=False):
        speed = ratios(results[name]["peers"])
        colours = ["#1f6feb" if peer.startswith("unstuck") else "#adb5bd" for peer in speed]
        axes.bar_label(axes.barh(list(speed), list(speed.values()), color=colours), fmt=" %.2fx")
        axes.invert_yaxis()
        axes.set_title(results[name]["title"], loc="left", fontweight="bold")
        axes.set_xlim(0, 1.2 * max(speed.values()))
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(results, docs):
    """Replaces all that follows the marker."""
    marker = "<!-- benchmarks/run.py writes the rest. -->"
    page = docs / "benchmarks.md"
    sections = [section(name, result) for name, result in results.items() if name != "machine"]
    parts = [page.read_text().partition(marker)[0] + marker, results["machine"], *sections]
    page.write_text("\n\n".join(parts) + "\n")
    chart(results, docs / "benchmarks.svg")
