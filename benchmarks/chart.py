"""The main table's ratios as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.results import RPCDATALOADER, TORCH, Row
from benchmarks.suites.throughput import THROUGHPUT

PEER_COLOURS = {TORCH: "#e69f00", RPCDATALOADER: "#0072b2"}
BAR_HEIGHT = 0.38


def draw_chart(rows: Sequence[Row], path: Path) -> bool:
    """Return whether there was anything to draw."""
    # Imported late, to keep it out of the process while that is being measured.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.table == THROUGHPUT and row.ratios().keys() & PEER_COLOURS]
    if not rows:
        return False
    figure = Figure(figsize=(9, 1.5 + 0.6 * len(rows)), dpi=150, layout="constrained")
    axes = figure.subplots()
    for place, (peer, colour) in enumerate(PEER_COLOURS.items()):
        ratios = {y: row.ratios()[peer] for y, row in enumerate(rows) if peer in row.ratios()}
        if ratios:
            positions = [y + (place - 0.5) * BAR_HEIGHT for y in ratios]
            bars = axes.barh(
                positions, list(ratios.values()), BAR_HEIGHT, color=colour, label=f"against {peer}"
            )
            axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="grey", linestyle="--", linewidth=1, zorder=0)
    axes.set_yticks(range(len(rows)), [row.label.replace(": ", "\n", 1) for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("rpcloader's samples/s over the peer's (higher is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    FigureCanvasAgg(figure).print_png(path)
    return True
