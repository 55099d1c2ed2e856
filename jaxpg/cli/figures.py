"""The one look of every chart. Figures are made without pyplot, so no display is needed."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxpg.cli.output import quantity
from jaxpg.runs import files

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct to colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


_DASHES = "-", "--", ":", "-."
DISTINCT_LINES = len(COLOURS) * len(_DASHES)


def new_chart(x_label: str, *y_labels: str, title: str = "") -> list["Axes"]:
    """One panel per y label, stacked over a shared x axis."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2 + 1.8 * len(y_labels)), dpi=110, layout="constrained")
    panels = list(figure.subplots(len(y_labels), sharex=True, squeeze=False).flat)
    for axes, y_label in zip(panels, y_labels, strict=True):
        axes.set(ylabel=y_label, axisbelow=True, xmargin=0.01)
        axes.set_prop_cycle(
            color=COLOURS * len(_DASHES), linestyle=[x for x in _DASHES for _ in COLOURS]
        )
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
    panels[0].set_title(title, loc="left", parse_math=False)
    panels[-1].set_xlabel(x_label)
    panels[-1].xaxis.set_major_formatter(lambda value, _: quantity(value))
    return panels


def save_figure(axes: "Axes", path: Path) -> None:
    """Write the chart in the format that the path's suffix names."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    lines, labels = axes.get_legend_handles_labels()
    if 0 < len(labels) <= DISTINCT_LINES:
        columns = max(1, min(len(labels), 105 // (max(map(len, labels)) + 8)))  # characters across
        figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(labels) // columns))
        place: dict[str, Any] = {"loc": "outside lower left", "ncols": columns}
        legend = figure.legend(lines, labels, frameon=False, fontsize="small", **place)
        for text in legend.get_texts():
            text.set_parse_math(False)  # labels hold users' paths, in which $ is only a $
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower())
    files.replace_whole(path, picture.getvalue())
