"""Turns results into the tables of docs/benchmarks.md, and its chart."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from statistics import median

from harness import is_rival

PACKAGES = ["torch", "torchdata", "spdl-core", "grain", "loky", "joblib", "mpire", "pebble"]
CHARTED = ["fashion", "nine", "frames", "jpeg", "uneven", "threads", "submit", "arrays"]
STARTS = {
    "start": ("5,000 paths", "start_up.py", "5000"),
    "start-trainer": ("With transformers, 5,000 paths", "start_up_trainer.py", "5000"),
    # With so small a dataset, stock too starts its workers all at once.
    "start-trainer-small": ("With transformers, 10 paths", "start_up_trainer.py", "10"),
    "start-unlisted": ("The same, after another package", "start_up_unlisted.py", "10"),
    "start-wine": ("Under Wine, 5,000 paths", "start_up.py", "5000"),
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


def wall_of(peers, name):
    return median(peers[name]["wall"])


def rows_of(result):
    """One row for each of our peers. A speed is stock's wall time over that peer's."""
    peers = result["peers"]
    for ours, stocks in result["rows"].items():
        stock = min(stocks, key=lambda name: wall_of(peers, name))
        speed = {name: wall_of(peers, stock) / wall_of(peers, name) for name in peers}
        paired = [a / b for a, b in zip(peers[stock]["wall"], peers[ours]["wall"], strict=True)]
        others = {*filter(is_rival, peers)} - {stock}
        rivals = [f"{name}, {speed[name]:.2f}" for name in sorted(others, key=speed.get)[-1:]]
        bounds = [f"{name[7:]}, {speed[name]:.2f}" for name in peers if name.startswith("bound")]
        yield [
            result["title"] + f": `{ours}`" * (len(result["rows"]) > 1),
            f"{wall_of(peers, stock):.3g}",
            f"**{speed[ours]:.2f}** ({min(paired):.2f} to {max(paired):.2f})",
            f"{speed[f'{ours}, retries=2']:.2f}",
            f"{speed[f'{ours}, older']:.2f}",
            "; ".join(rivals + bounds),
            f"{(peers[ours]['pss'][0] - peers[stock]['pss'][0]) / 1e6:+,.0f}",
        ]


def against_peers(title, results):
    header = ["", "Stock, s", "Our speed", "`retries=2`", "Older", "Fastest other", "Peak, MB"]
    return f"### {title}\n\n{table(header, [row for each in results for row in rows_of(each)])}"


def consumer(result):
    rows = [
        [
            case.replace(" ", ", ") + " workers",
            *(f"{1e6 * median(f[case]):,.0f}" for f in result.values()),
        ]
        for case in result["unstuck"]
    ]
    return f"### The consumer's CPU time for a small batch, µs\n\n{table(['', *result], rows)}"


def auto(results):
    rows = []
    for result in results:
        walls = {name.partition("=")[2]: wall_of(result["peers"], name) for name in result["peers"]}
        found, best = walls.pop("auto"), min(walls, key=walls.get)
        rows.append(
            [result["title"], best, f"{walls[best]:.3g}", f"{found / walls[best] - 1:+.0%}"]
        )
    header = ["", "Best fixed count", "Its time, s", '`"auto"`']
    return f'### `num_workers="auto"`\n\n{table(header, rows)}'


def starts(results):
    rows = [
        [
            f"{STARTS[name][0]}: {peer}",
            spread(figures["first epoch"]),
            spread(figures["later epoch"]),
            megabytes(median(figures["memory"])),
        ]
        for name, result in results.items()
        for peer, figures in result.items()
    ]
    header = ["", "First epoch, s", "Later epoch, s", "Memory, MB"]
    return f"### The first batch with 4 spawned workers\n\n{table(header, rows)}"


def imports(result):
    rows = [
        [f"`import {name}`", spread([1000 * t for t in f["wall"]])] for name, f in result.items()
    ]
    return f"### Import\n\n{table(['', 'ms'], rows)}"


def watched(result):
    rows = []
    for job, peers in result.items():
        stock, ours = peers["python"], peers["unstuck run"]
        paired = [a / b for a, b in zip(ours["cpu"], stock["cpu"], strict=True)]
        more = (median(ours["memory"]) - median(stock["memory"])) / 1e6
        watchdog = megabytes(median(ours["watchdog"]))
        watchdog = f"{median(ours['watchdog_cpu']):.2f} s, {watchdog} MB"
        rows.append([job, spread(stock["cpu"]), spread(paired, ".2f"), f"{more:+.0f}", watchdog])
    header = ["", "CPU under `python`, s", "Watched, as a ratio", "The job, MB", "The watchdog"]
    return f"### The cost of watching\n\n{table(header, rows)}"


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


def sections(results):
    def named(*beginnings):
        return {name: each for name, each in results.items() if name.startswith(beginnings)}

    pools = named("submit", "arrays", "short-pools", "pool-map", "map-")
    loaders = [each for name, each in results.items() if "rows" in each and name not in pools]
    yield against_peers("Loaders", loaders)
    yield against_peers("Pools and `map`", pools.values())
    yield consumer(results["consumer"])
    yield starts(named("start"))
    yield auto(named("auto").values())
    for write, name in (
        (watched, "watched"),
        (imports, "import"),
        (shared, "shared"),
        (scale, "scale"),
    ):
        yield write(results[name])


def chart(results, path):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "unstuck"})
    names = [name for name in CHARTED if name in results]
    figure, grid = pyplot.subplots(4, 2, figsize=(11, 8), layout="constrained")
    for axes, name in zip(grid.flat, names, strict=False):
        speed = ratios(results[name]["peers"])
        speed = {peer: ratio for peer, ratio in speed.items() if not re.search("older|bound", peer)}
        colours = ["#1f6feb" if peer.startswith("unstuck") else "#adb5bd" for peer in speed]
        axes.bar_label(axes.barh(list(speed), list(speed.values()), color=colours), fmt=" %.2fx")
        axes.invert_yaxis()
        axes.set_title(results[name]["title"], loc="left", fontweight="bold")
        axes.set_xlim(0, 1.2 * max(speed.values()))
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(results, docs):
    """Replaces what lies between the two markers."""
    begin, end = "<!-- benchmarks/run.py writes from here -->", "<!-- to here -->"
    page, figures = docs / "benchmarks.md", dict(results)
    before, _, rest = page.read_text().partition(begin)
    parts = [
        before + begin,
        figures.pop("machine"),
        *sections(figures),
        end + rest.partition(end)[2],
    ]
    page.write_text("\n\n".join(parts))
    chart(results, docs / "benchmarks.svg")
