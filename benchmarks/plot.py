"""Draw docs/h100.svg from the tables in docs/performance.md.

python -m benchmarks.plot [FILE]
"""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
BAR = 0.27


def table(heading):
    """The first table under a heading: its named workloads' rows, by column."""
    section = (DOCS / "performance.md").read_text(encoding="utf-8").split(f"\n### {heading}\n")[1]
    lines = [line for line in section.split("\n##")[0].splitlines() if line.startswith("| ")]
    columns, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    named = (row for row in rows if row[0].startswith("`"))
    return {row[0].strip("`"): dict(zip(columns, row, strict=True)) for row in named}


def series():
    """Tokens a second as the tables write them, by workload. The peer comes first."""
    bf16, fp8 = table("bf16"), table("FP8")
    return {
        "mini-sglang, bf16": {name: row["mini-sglang"] for name, row in bf16.items()},
        "Headrace, bf16": {name: row["Tokens/s"] for name, row in bf16.items()},
        "Headrace, FP8": {name: row["Tokens/s"] for name, row in fp8.items()},
    }


def draw(path):
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes, drawn = figure.subplots(), series()
    peer = next(iter(drawn.values()))
    colours = "darkgrey", "tab:blue", "tab:orange"
    for index, (label, rates) in enumerate(drawn.items()):
        places = [list(peer).index(name) + (index - 1) * BAR for name in rates]
        ratios = [_number(rate) / _number(peer[name]) for name, rate in rates.items()]
        bars = axes.barh(places, ratios, BAR, label=label, color=colours[index])
        axes.bar_label(bars, list(rates.values()), padding=3, fontsize=8)
    axes.set_yticks(range(len(peer)), list(peer))
    axes.set_xlabel("Times mini-sglang's throughput on one H100; labels are tokens a second")
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.legend(loc="lower right", fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "same ids each time"}):
        figure.savefig(path, metadata={"Date": None})


def _number(text):
    return float(text.replace(",", ""))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", default=DOCS / "h100.svg")
    draw(parser.parse_args().file)
