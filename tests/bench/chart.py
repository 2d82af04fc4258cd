"""The chart of latency against throughput."""

from pathlib import Path
from typing import NamedTuple


class Point(NamedTuple):
    streams: int
    tokens_per_second: float
    ms_per_token: float


def draw(curves: dict[str, list[Point]], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        _, rates, latencies = zip(*points, strict=True)
        (line,) = axes.plot(rates, latencies, marker="o", markersize=4, label=name)
        for point in points[1:]:
            style = {"color": line.get_color(), "fontsize": 8, "textcoords": "offset points"}
            axes.annotate(str(point.streams), point[1:], (4, -10), **style)
    axes.set(xlabel="Output tokens/s, all streams", ylabel="ms between a stream's tokens")
    axes.set(title=title, xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "baton"}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
