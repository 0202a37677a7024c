"""The plot of `spectre plan`. It needs the extra `plot`."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from spectre.gateway.simulation.predict import Outcome
from spectre.gateway.simulation.sweeps import Sweep
from spectre.gateway.tools.terminal import ToolError

SUFFIXES = (".svg", ".png", ".pdf")


def check(path: Path) -> None:
    """Before the simulation, which takes a while."""
    if path.suffix.lower() not in SUFFIXES or not path.parent.is_dir():
        kinds = ", ".join(SUFFIXES)
        raise ToolError(f"cannot write {path}: --plot needs a {kinds} file in a folder that exists")
    if find_spec("matplotlib") is None:
        raise ToolError("--plot needs matplotlib, which the extra `plot` installs")


def draw(path: Path, loads: Mapping[int, tuple[Outcome, Sweep, Sweep]], baseline: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    load, tails, delay = figure.subplots(1, 3, sharey=True)
    gains = [outcome.speed_up for outcome, _, _ in loads.values()]
    load.plot(list(loads), gains, color="#999999")
    for (streams, (_, *sweeps)), gain in zip(loads.items(), gains, strict=True):
        (dot,) = load.plot(streams, gain, "o", label=f"{streams} stream{'s' * (streams > 1)}")
        for axes, sweep in zip((tails, delay), sweeps, strict=True):
            axes.plot(*zip(*sweep.points, strict=True), ".-", color=dot.get_color())
    load.set(xlabel="Streams on each target", ylabel=f"Speed-up over {baseline} (simulated)")
    tails.set(xlabel="Tails for each target")
    delay.set(xlabel="Delay added to each round trip, ms")
    for axes in (load, tails):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    load.yaxis.set_major_formatter("{x:g}x")
    for axes in (load, tails, delay):
        axes.axhline(1, color="#666666", linewidth=1, linestyle=":")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=8, frameon=False)
    try:
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "spectre"}):
            figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    except OSError as error:
        raise ToolError(f"cannot write {path}: {error.strerror}") from None
