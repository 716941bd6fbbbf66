"""A bar chart of rpcloader's rate over its peers', with the real workloads first."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import RPCLOADER, TORCH, Row
from benchmarks.suites.real import REAL
from benchmarks.suites.throughput import THROUGHPUT

# Each panel has its own scale, so that a synthetic tenfold gain does not flatten the real ones.
PANELS = {REAL: "Real workloads, with no line changed", THROUGHPUT: "Synthetic workloads"}
AGAINST_TORCH, AGAINST_OTHERS = "against torch", "against the fastest other loader"
COLOURS = {AGAINST_TORCH: "#e69f00", AGAINST_OTHERS: "#0072b2"}
BAR_HEIGHT = 0.4


def draw_chart(rows: Sequence[Row], path: Path) -> bool:
    """Return whether there was anything to draw."""
    # matplotlib is imported late, to keep it out of the process while that is being measured.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels = {
        title: drawn
        for table, title in PANELS.items()
        if (drawn := [row for row in rows if row.table == table and _bars(row)])
    }
    if not panels:
        return False
    heights = [0.8 + 0.36 * len(drawn) for drawn in panels.values()]
    figure = Figure(figsize=(9, 0.6 + sum(heights)), dpi=150, layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for [axes], (title, drawn) in zip(grid, panels.items(), strict=True):
        _draw_panel(axes, title, drawn)
    axes.set_xlabel("rpcloader's samples/s over the peer's (higher is better)")
    legend = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside upper right", ncols=2, frameon=False)
    FigureCanvasAgg(figure).print_png(path)
    return True


def _bars(row: Row) -> dict[str, tuple[float, str]]:
    """Return the length and the label of each of a row's bars."""
    ratios = {name: ratio for name, ratio in row.ratios().items() if not name.startswith(RPCLOADER)}
    bars = {}
    if (ratio := ratios.pop(TORCH, None)) is not None:
        bars[AGAINST_TORCH] = ratio, f"{ratio:.2f}x"
    if ratios:
        fastest = min(ratios, key=ratios.get)
        bars[AGAINST_OTHERS] = ratios[fastest], f"{ratios[fastest]:.2f}x {fastest}"
    return bars


def _draw_panel(axes: Any, title: str, rows: Sequence[Row]) -> None:
    for y, bars in enumerate(map(_bars, rows)):
        for place, (series, (ratio, label)) in enumerate(bars.items()):
            middle = y + (place - (len(bars) - 1) / 2) * BAR_HEIGHT
            drawn = axes.barh(middle, ratio, BAR_HEIGHT, color=COLOURS[series])
            axes.bar_label(drawn, [label], padding=3, fontsize=8)
    axes.axvline(1, color="grey", linestyle="--", linewidth=1, zorder=0)
    axes.set_yticks(range(len(rows)), [row.label for row in rows], fontsize=9)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.2)
    axes.set_title(title, loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
