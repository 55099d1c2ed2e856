"""The one look of every chart. Figures are made without pyplot, so no display is needed."""

from pathlib import Path
from typing import TYPE_CHECKING

from jaxpg.cli.output import quantity

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct to colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def new_axes(x_label: str, y_label: str, title: str = "") -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4), dpi=130, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, loc="left")
    axes.set_prop_cycle(color=COLOURS)
    axes.xaxis.set_major_formatter(lambda value, _: quantity(value))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.margins(x=0.01)
    return axes


def save_figure(axes: "Axes", path: Path) -> None:
    """Write the chart in the format that the path's suffix names."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
