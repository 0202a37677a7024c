"""Draws the sweep of benchmarks/lending.py, as an SVG and a PNG file beside its JSON file."""

import json
from pathlib import Path

STYLES = {  # colours that the colour-blind can tell apart
    "ours": {"color": "#0072b2", "marker": "o", "linewidth": 2.2, "zorder": 3},
    "priority tags alone": {"color": "#d55e00", "marker": "s", "linestyle": "--"},
    "no scheduling": {"color": "#009e73", "marker": "^", "linestyle": "-."},
}
GUIDE = {"color": "#666666", "linewidth": 1, "linestyle": ":"}


def draw(path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    target, native = figure.subplots(1, 2, sharex=True)
    sides = [side for report in json.loads(path.read_text()) for side in report["sides"]]
    for name, style in STYLES.items():
        if not (own := [side["native_loads"][0] for side in sides if side["name"] == name]):
            continue
        own.sort(key=lambda each: each["load"])
        loads = [each["load"] for each in own]
        ratios = [each["target"]["against_baseline"]["decode_rate"] for each in own]
        target.plot(loads, [ratio and ratio["value"] for ratio in ratios], label=name, **style)
        native.plot(loads, [each["native"]["decode_rate_kept"] for each in own], **style)
    target.axhline(1, **GUIDE)
    native.axhline(0.9, label="plain decoding (left), the budget (right)", **GUIDE)
    target.set_title("The target: decode rate over stock SGLang's", fontsize=11)
    native.set_title("The tail's own user: decode rate kept", fontsize=11)
    target.yaxis.set_major_formatter("{x:g}x")
    native.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (target, native):
        axes.set_xlabel("Share of the time that its user keeps the tail busy")
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlim(-0.04, 1.04)
        axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#eeeeee")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "spectre"}):  # small and repeatable
        figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})
    figure.savefig(path.with_suffix(".png"), dpi=110)
    print(f"\nThe plot is in {path.with_suffix('.svg')} and .png", flush=True)
