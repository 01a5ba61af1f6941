"""The kinds of figure. Each names a variable of a result, and takes its axis labels from the result too."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from pyro_eavae.report.mosaic import mosaic

Results = Mapping[str, xr.Dataset]  # by run
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
HEAVY_TAIL = 20  # times the median: a histogram that reaches further gets a logarithmic axis
FEW_DECADES = 300  # a logarithmic axis with a smaller ratio of its ends needs ticks between the powers of ten
LEAST_MOSAIC_WIDTH = 400  # pixels
STRAY_SHARE, STRAY_FACTOR = 0.02, 3  # so few values, if they reach so many times further than the rest, are strays


def without_strays(values: np.ndarray) -> np.ndarray:
    """One odd image would squeeze all the rest into a corner."""
    low, high = np.nanquantile(values, [STRAY_SHARE, 1 - STRAY_SHARE], method="nearest")
    reach = STRAY_FACTOR * (high - low)
    return values[(values >= low - reach) & (values <= high + reach)] if reach else values


def label_of(array: xr.DataArray) -> str:
    return str(array.attrs.get("long_name", array.name))


@dataclass(frozen=True)
class Panel:
    """`levels` and `marks` are horizontal and vertical lines, by label: a number, or the name of one in the result."""

    name: str
    levels: Mapping[str, float | str] = field(default_factory=dict, kw_only=True)
    marks: Mapping[str, float | str] = field(default_factory=dict, kw_only=True)

    def figures(self, results: Results) -> Iterator[Figure]:
        """All runs on one pair of axes or, where they would not be told apart, one figure for each."""
        runs = [
            (run, result, colour)
            for (run, result), colour in zip(results.items(), cycle(COLOURS))
            if self.name in result
        ]
        if not runs:
            return
        apart = self.is_per_run(runs[0][1][self.name])
        for together in [[run] for run in runs] if apart else [runs]:
            figure = Figure((4.6, 3.4), layout="constrained")
            axes = figure.add_subplot()
            for run, result, colour in together:
                self.draw(axes, result, run, colour)
            self._lines(axes, together)
            self.label_ticks(axes)
            if apart:
                figure.suptitle(together[0][0], fontsize=10)
            if count := len(axes.get_legend_handles_labels()[1]):
                figure.set_figheight(3.4 + 0.1 * count)
                figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
            yield figure

    def is_per_run(self, values: xr.DataArray) -> bool:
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
    """One point per image, with a bar between the two variables of `interval`."""

    interval: tuple[str, str] | None = None

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        x = result[values.dims[0]]
        is_shown = np.isin(x, without_strays(x.values)) & np.isin(values, without_strays(values.values))
        x, values = x[is_shown], values[is_shown]
        axes.plot(x, values, ".", color=colour, label=_noting_strays(run, int(np.sum(~is_shown))))
        if self.interval:
            low, high = (result[name][is_shown] for name in self.interval)
            axes.vlines(x, low, high, color=colour, linewidth=0.8, alpha=0.6)
        axes.set(xlabel=label_of(x), ylabel=label_of(values))


@dataclass(frozen=True)
class Histogram(Panel):
    """Of all values or, `by` a dimension, of each of its entries."""

    by: str | None = None
    log: bool = False

    def is_per_run(self, values: xr.DataArray) -> bool:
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


@dataclass(frozen=True)
class Dots(Panel):
    """One value per category."""

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        axes.plot(result[values.dims[0]].values.astype(str), values, "o", color=colour, label=run)
        axes.update_datalim([(0, 0)], updatex=False)
        axes.tick_params("x", rotation=25)
        axes.set(xlabel=str(values.dims[0]), ylabel=label_of(values))


@dataclass(frozen=True)
class Pictures(Panel):
    """A grid of images. With `each`, every image has its own grey scale; otherwise they share one."""

    each: bool = False

    def is_per_run(self, values: xr.DataArray) -> bool:
        return True

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        grid = mosaic(values.values, self.each)
        # Enlarged here, and then smoothly shrunk by the browser, so that no grid line drops out on a narrow screen.
        zoom = math.ceil(LEAST_MOSAIC_WIDTH / grid.shape[1])
        grid = grid.repeat(zoom, 0).repeat(zoom, 1)
        axes.imshow(grid, interpolation="auto")
        axes.set(xlabel=label_of(values), xticks=[], yticks=[], frame_on=False)
        if values.ndim == 5 and values.dims[0] in result.coords:
            names = result[values.dims[0]].values
            axes.set_yticks((np.arange(len(names)) + 0.5) * len(grid) / len(names), names)
        axes.figure.set_figheight(min(3.8, 0.9 + 3.9 * grid.shape[0] / grid.shape[1]))  # type: ignore[union-attr]


@dataclass(frozen=True)
class Heatmap(Panel):
    """The last two dimensions, side by side for each entry of a third."""

    def is_per_run(self, values: xr.DataArray) -> bool:
        return True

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


def _noting_strays(label: str, count: int) -> str:
    return f"{label} ({count} far off the plot)" if count else label


def _has_a_heavy_tail(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() >= 0 and finite.max() > HEAVY_TAIL * np.median(finite) > 0)
