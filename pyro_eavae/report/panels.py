"""The kinds of figure. Each names a variable of a result, and takes its axis labels from the result too."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle
from typing import ClassVar

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from pyro_eavae.report.mosaic import mosaic
from pyro_eavae.results import IMAGE, VECTOR

Results = Mapping[str, xr.Dataset]  # by run
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
LEFT, RIGHT, TOP, BOTTOM, LEGEND_ROW = 0.75, 0.15, 0.35, 0.55, 0.18  # inches
HEAVY_TAIL = 20  # times the median: a histogram that reaches further gets a logarithmic axis
FEW_DECADES = 300  # a logarithmic axis with a smaller ratio of its ends needs ticks between the powers of ten
LEAST_MOSAIC_WIDTH = 400  # pixels
LABEL_WIDTH = 28  # characters


def label_of(array: xr.DataArray) -> str:
    return str(array.attrs.get("long_name", array.name))


@dataclass(frozen=True)
class Panel:
    """`levels` and `marks` are horizontal and vertical lines, by label: a number, or the name of one in the result."""

    name: str
    levels: Mapping[str, float | str] = field(default_factory=dict, kw_only=True)
    marks: Mapping[str, float | str] = field(default_factory=dict, kw_only=True)
    needs_layout: ClassVar[bool] = False  # fixed margins are twice as fast, where the labels fit them

    def figures(self, results: Results) -> Iterator[Figure]:
        """All runs on one pair of axes or, where they would not be told apart, one figure for each."""
        colours = dict(zip(results, cycle(COLOURS)))
        runs = [(run, result, colours[run]) for run, result in results.items() if self.name in result]
        if not runs:
            return
        apart = self.is_per_run()
        for together in [[run] for run in runs] if apart else [runs]:
            figure = Figure((4.6, 3.2), layout="constrained" if self.needs_layout else None)
            axes = figure.add_subplot()
            for run, result, colour in together:
                self.draw(axes, result, run, colour)
            self._lines(axes, together)
            self.label_ticks(axes)
            if apart:
                (figure.suptitle if self.needs_layout else axes.set_title)(together[0][0], fontsize=10)
            self._arrange(figure, axes.get_legend_handles_labels()[1])
            yield figure

    def _arrange(self, figure: Figure, labels: list[str]) -> None:
        """Make room for the legend below the axes."""
        columns = 2 if max(map(len, labels), default=0) <= LABEL_WIDTH else 1
        legend_height = LEGEND_ROW * math.ceil(len(labels) / columns)
        figure.set_figheight(figure.get_figheight() + legend_height)
        if labels:
            figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=8)
        if not self.needs_layout:
            width, height = figure.get_size_inches()
            figure.subplots_adjust(LEFT / width, (BOTTOM + legend_height) / height, 1 - RIGHT / width, 1 - TOP / height)

    def is_per_run(self) -> bool:
        return False

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        raise NotImplementedError

    def label_ticks(self, axes: Axes) -> None:
        """Called once the axes have their final limits."""

    def _lines(self, axes: Axes, runs: list[tuple[str, xr.Dataset, str]]) -> None:
        styles = cycle(("--", ":", "-."))
        for line, wanted in ((axes.axhline, self.levels), (axes.axvline, self.marks)):
            for (label, source), style in zip(wanted.items(), styles):
                places = {
                    float(result[source] if isinstance(source, str) else source): colour for _, result, colour in runs
                }
                for index, (place, colour) in enumerate(places.items()):
                    shade = colour if len(places) > 1 else "0.3"
                    line(place, color=shade, linestyle=style, linewidth=1, label=None if index else label)


@dataclass(frozen=True)
class Curve(Panel):
    """Along the last dimension, shaded by `<name>_error` if the result has it."""

    from_zero: bool = True

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        x = result[values.dims[-1]]
        names = [f"{run}, {name}" for name in result[values.dims[0]].values] if values.ndim == 2 else [run]
        for name, line, style in zip(names, np.atleast_2d(values), cycle(("-", "--", ":"))):
            axes.plot(x, line, style, color=colour, label=name, marker="." if len(x) <= 30 else None)
        if (error := result.get(f"{self.name}_error")) is not None:
            axes.fill_between(x, values - error, values + error, color=colour, alpha=0.25, linewidth=0)
        if self.from_zero:
            axes.update_datalim([(0, 0)], updatex=False)
        axes.set(xlabel=label_of(x), ylabel=label_of(values))


@dataclass(frozen=True)
class Scatter(Panel):
    """One point per observation, with a bar between the two variables of `interval`."""

    interval: tuple[str, str] | None = None

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        x = result[values.dims[0]]
        axes.plot(x, values, ".", color=colour, label=run)
        if self.interval:
            low, high = (result[name] for name in self.interval)
            axes.vlines(x, low, high, color=colour, linewidth=0.8, alpha=0.6)
        axes.set(xlabel=label_of(x), ylabel=label_of(values))


@dataclass(frozen=True)
class Histogram(Panel):
    """Of all values or, `by` a dimension, of each of its entries."""

    by: str | None = None
    log: bool = False

    def is_per_run(self) -> bool:
        return self.by is not None

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        parts = (
            zip(result[self.by].values, values.values, cycle(COLOURS)) if self.by else [(run, values.values, colour)]
        )
        is_log = self.log or (self.by is not None and _has_a_heavy_tail(values.values))
        for name, part, shade in parts:
            shown = part[np.isfinite(part) & (part > 0 if is_log else True)].astype("f8")
            if shown.size:
                counts, edges = np.histogram(np.log10(shown) if is_log else shown, 40)
                axes.stairs(counts / counts.max(), 10**edges if is_log else edges, color=shade, label=str(name))
        axes.set(xlabel=label_of(values), ylabel="frequency / highest", xscale="log" if is_log else "linear")

    def label_ticks(self, axes: Axes) -> None:
        if axes.get_xscale() != "log":
            return
        low, high = axes.get_xlim()
        multiples = (1, 2, 5) if high / low < FEW_DECADES else (1,)
        # The usual formatter writes maths markup, which is off so that run names stay text.
        axes.xaxis.set(
            major_locator=LogLocator(subs=multiples, numticks=6),
            major_formatter="{x:g}",
            minor_formatter=NullFormatter(),
        )


class Dots(Panel):
    """One value per category."""

    needs_layout = True

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        axes.plot(result[values.dims[0]].values.astype(str), values, "o", color=colour, label=run)
        axes.update_datalim([(0, 0)], updatex=False)
        axes.tick_params("x", rotation=25)
        axes.set(xlabel=str(values.dims[0]), ylabel=label_of(values))


class PerRunPanel(Panel):
    """A kind of figure that has room for only one run."""

    needs_layout = True

    def is_per_run(self) -> bool:
        return True


@dataclass(frozen=True)
class Pictures(PerRunPanel):
    """A grid of images, or of vectors as lines. With `each`, every one has its own scale; otherwise they share one."""

    each: bool = False

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        is_vector = values.dims[-1:] == VECTOR
        height, width = (_draw_vectors if is_vector else _draw_images)(axes, values.values, self.each)
        axes.set(xlabel=label_of(values), xticks=[], yticks=[], frame_on=False)
        if values.ndim == len(VECTOR if is_vector else IMAGE) + 2 and values.dims[0] in result.coords:
            names = result[values.dims[0]].values
            axes.set_yticks((np.arange(len(names)) + 0.5) * height / len(names), names)
        axes.figure.set_figheight(min(3.8, 0.9 + 3.9 * height / width))  # type: ignore[union-attr]


def _draw_images(axes: Axes, images: np.ndarray, each: bool) -> tuple[float, float]:
    grid = mosaic(images, each)
    # Enlarged here, and then smoothly shrunk by the browser, so that no grid line drops out on a narrow screen.
    zoom = math.ceil(LEAST_MOSAIC_WIDTH / grid.shape[1])
    axes.imshow(grid.repeat(zoom, 0).repeat(zoom, 1), interpolation="auto")
    return zoom * grid.shape[0], zoom * grid.shape[1]


def _draw_vectors(axes: Axes, vectors: np.ndarray, each: bool) -> tuple[float, float]:
    """Vectors (rows, columns, D), or (N, D) in a square. Each is a line over its dimensions, in a cell of side 1."""
    columns = vectors.shape[1] if vectors.ndim == 3 else math.ceil(math.sqrt(len(vectors)))
    lines = np.nan_to_num(vectors.reshape(-1, vectors.shape[-1]))
    low, high = (extreme(lines, axis=1 if each else None, keepdims=True) for extreme in (np.min, np.max))
    shares = (lines - low) / np.maximum(high - low, 1e-12)
    row, column = np.divmod(np.arange(len(lines)), columns)
    across = np.linspace(0.05, 0.95, lines.shape[1])
    axes.plot((column[:, None] + across).T, (row[:, None] + 0.95 - 0.9 * shares).T, color=COLOURS[0], linewidth=0.7)
    axes.vlines(range(1, columns), 0, row[-1] + 1, color="0.85", linewidth=0.7)
    axes.set(xlim=(0, columns), ylim=(row[-1] + 1, 0))
    return row[-1] + 1, columns


class Seeds(PerRunPanel):
    """A ranking: a row for each variant, a dot for each of its seeds, and the interval of its mean."""

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        seeds, rows = result[self.name], np.arange(result.sizes["run"])
        heights = rows[:, None] + np.linspace(0.12, 0.24, seeds.shape[1])  # so that equal seeds do not hide each other
        axes.plot(seeds.values.ravel(), heights.ravel(), "o", color=COLOURS[1], markersize=4, label="one seed")
        axes.errorbar(result["gap"], rows, xerr=result["margin"], fmt="D", color=colour, label="mean, and its interval")
        axes.axvline(0, color="0.3", linestyle="--", linewidth=1)
        axes.set_yticks(rows, [textwrap.fill(name, LABEL_WIDTH) for name in result["run"].values])
        axes.set(xlabel=label_of(seeds), ylim=(len(rows) - 0.4, -0.5))
        axes.figure.set_size_inches(6.4, 1.3 + 0.5 * len(rows))  # type: ignore[union-attr]


class Heatmap(PerRunPanel):
    """The last two dimensions, side by side for each entry of a third."""

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values, figure = result[self.name], axes.figure
        y, x = (result[dim] for dim in values.dims[-2:])
        titles = result[values.dims[0]].values if values.ndim == 3 else [""]
        axes.remove()
        row = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
        for part, title, plane in zip(row, titles, values.values.reshape(-1, len(y), len(x))):
            mesh = part.pcolormesh(x, y, plane, vmin=0, vmax=float(values.max()), rasterized=True)
            part.set_title(title, fontsize=9)
        row[0].set_ylabel(label_of(y))
        row[len(row) // 2].set_xlabel(label_of(x))
        figure.colorbar(mesh, ax=row, label=label_of(values), location="bottom")


def _has_a_heavy_tail(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() >= 0 and finite.max() > HEAVY_TAIL * np.median(finite) > 0)
