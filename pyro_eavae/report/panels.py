"""The kinds of figure. Each names a variable of a result, and takes its axis labels from the result too."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm, Normalize, to_hex
from matplotlib.ticker import LogLocator, NullFormatter

from pyro_eavae.report.mosaic import mosaic
from pyro_eavae.results import VECTOR

WIDE_RANGE = 40  # a smaller ratio of the ends of a curve is clearer on a linear axis
FEW_DECADES = 300  # a logarithmic axis with a smaller ratio of its ends needs ticks between the powers of ten
LEAST_MOSAIC_WIDTH = 400  # pixels
GROUP_WIDTH, LABEL_WIDTH, AXIS_LABEL_WIDTH = 10, 24, 40  # characters
MOST_BINS, MOST_NAMED_COLUMNS = 30, 30
MOST_DECADES = 8  # of a histogram. Smaller values fall into its first bin


class Series(NamedTuple):
    """One run's part of a figure."""

    run: str
    result: xr.Dataset
    colour: str


def coloured(results: Mapping[str, xr.Dataset]) -> list[Series]:
    """Each result, with the next colour of matplotlib's cycle."""
    return [Series(run, result, to_hex(f"C{number}")) for number, (run, result) in enumerate(results.items())]


def label_of(array: xr.DataArray) -> str:
    return str(array.attrs.get("long_name", array.name))


@dataclass(frozen=True)
class Panel:
    """`levels` and `marks` are horizontal and vertical lines, by label: a number, or the name of one in the result.

    `interval` names the variables at the two ends of each point's bar. `log` says whether the values get a logarithmic
    axis. By default they do if they span decades.
    """

    name: str
    levels: Mapping[str, float | str] = field(default_factory=dict)
    marks: Mapping[str, float | str] = field(default_factory=dict)
    interval: tuple[str, str] | None = None
    log: bool | None = None
    is_per_run = False  # whether runs could not be told apart on one pair of axes

    def height(self, values: xr.DataArray) -> float:
        """As a share of the usual figure's."""
        return 1.0

    def draw(self, axes: Axes, runs: Sequence[Series]) -> None:
        raise NotImplementedError

    def plot(self, axes: Axes, runs: Sequence[Series]) -> None:
        """The values, the reference lines, and the legend above the axes."""
        self.draw(axes, runs)
        styles = cycle(("--", ":", "-."))
        for line, wanted in ((axes.axhline, self.levels), (axes.axvline, self.marks)):
            for (label, source), style in zip(wanted.items(), styles):
                places = {float(result.get(source, source)): colour for _, result, colour in runs}
                for index, (place, colour) in enumerate(places.items()):
                    shade = colour if len(places) > 1 else "0.4"
                    line(place, color=shade, linestyle=style, linewidth=1, label=None if index else label)
        _tick_decades(axes.xaxis, axes.yaxis)
        axes.set_ylabel(textwrap.fill(axes.get_ylabel(), AXIS_LABEL_WIDTH))
        title = runs[0].run if self.is_per_run else None
        if labels := axes.get_legend_handles_labels()[1]:
            columns = 2 if max(map(len, labels)) <= LABEL_WIDTH else 1
            axes.legend(title=title, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, borderaxespad=0)
        else:
            axes.set_title(title or "", fontsize="medium")

    def is_logarithmic(self, values: np.ndarray) -> bool:
        return bool((values > 0).any()) and (spans_decades(values) if self.log is None else self.log)


@dataclass(frozen=True)
class Curve(Panel):
    """Along the last dimension, shaded by `<name>_error` if the result has it. `points` are not joined."""

    from_zero: bool = True
    points: bool = False

    def draw(self, axes: Axes, runs: Sequence[Series]) -> None:
        for run, result, colour in runs:
            values = result[self.name]
            x = result[values.dims[-1]]
            names = [f"{run}, {name}" for name in result[values.dims[0]].values] if values.ndim == 2 else [run]
            styles = cycle([""] if self.points else ["-", "--", ":"])
            for name, line, style in zip(names, np.atleast_2d(values), styles):
                axes.plot(x, line, linestyle=style, color=colour, label=name, marker="." if len(x) <= 30 else None)
            if (error := result.get(f"{self.name}_error")) is not None:
                axes.fill_between(x, values - error, values + error, color=colour, alpha=0.25, linewidth=0)
            if self.interval:
                low, high = (result[name] for name in self.interval)
                axes.vlines(x, low, high, color=colour, linewidth=0.8, alpha=0.6)
        axes.set(xlabel=label_of(x), ylabel=label_of(values))
        xs, ys = (np.concatenate(each) for each in zip(*(line.get_data() for line in axes.lines)))
        levels = [float(result.get(source, source)) for source in self.levels.values() for _, result, _ in runs]
        if spans_decades(xs) and xs.max() > WIDE_RANGE * xs[xs > 0].min():
            _make_logarithmic(axes, "x", xs)
        if self.is_logarithmic(ys := np.append(ys, levels)):
            _make_logarithmic(axes, "y", ys)
        elif self.from_zero:
            axes.update_datalim([(0, 0)], updatex=False)


class Histogram(Panel):
    """Of each run's values. All share their bins."""

    def draw(self, axes: Axes, runs: Sequence[Series]) -> None:
        parts = [result[self.name].values.astype("f8") for _, result, _ in runs]
        parts = [part[np.isfinite(part)] for part in parts]
        pooled = np.concatenate(parts)
        bins = min(MOST_BINS, 1 + int(2 * math.sqrt(len(pooled))))
        if self.is_logarithmic(pooled):
            logs = np.log10(pooled[pooled > 0])
            edges = 10 ** np.histogram_bin_edges(logs.clip(min=logs.max() - MOST_DECADES), bins)
            axes.set_xscale("log")
        else:
            edges = np.histogram_bin_edges(pooled, bins)
        for (run, _, colour), part in zip(runs, parts):
            shares = np.histogram(part.clip(edges[0], edges[-1]), edges)[0] / max(1, len(part))
            axes.stairs(shares, edges, color=colour, label=run)
            axes.stairs(shares, edges, color=colour, fill=True, alpha=0.15)
        axes.set(xlabel=label_of(runs[0].result[self.name]), ylabel="share")


class Histograms(Histogram):
    """One for each entry of the first dimension, such as for each domain."""

    is_per_run = True

    def draw(self, axes: Axes, runs: Sequence[Series]) -> None:
        values = runs[0].result[self.name]
        names = values[values.dims[0]].values
        super().draw(axes, coloured({str(name): entry.to_dataset() for name, entry in zip(names, values)}))


class Dots(Panel):
    """A row for each category, with a dot for each run. The axis is logarithmic only if `log` says so."""

    def height(self, values: xr.DataArray) -> float:
        return 0.4 + 0.08 * len(values)

    def draw(self, axes: Axes, runs: Sequence[Series]) -> None:
        dim = runs[0].result[self.name].dims[0]
        names = list(dict.fromkeys(name for _, result, _ in runs for name in result[dim].values))
        for number, (run, result, colour) in enumerate(runs):
            shift = 0.5 * ((number + 0.5) / len(runs) - 0.5)  # so that no run hides another
            rows = [names.index(name) + shift for name in result[dim].values]
            axes.plot(result[self.name], rows, "o", color=colour, label=run)
            if self.interval:
                axes.hlines(rows, result[self.interval[0]], result[self.interval[1]], color=colour)
        _name_rows(axes, names, label_of(result[self.name]))
        if self.log and self.is_logarithmic(xs := np.concatenate([line.get_xdata() for line in axes.lines])):
            _make_logarithmic(axes, "x", np.append(xs, 0))


class Seeds(Panel):
    """A ranking: a row for each variant, a dot for each of its seeds, and the interval of its mean."""

    is_per_run = True

    def height(self, values: xr.DataArray) -> float:
        return 0.4 + 0.12 * len(values)

    def draw(self, axes: Axes, runs: Sequence[Series]) -> None:
        _, result, colour = runs[0]
        seeds, rows = result[self.name], np.arange(result.sizes["run"])
        heights = rows[:, None] + np.linspace(0.12, 0.24, seeds.shape[1])  # so that equal seeds do not hide each other
        axes.plot(seeds.values.ravel(), heights.ravel(), "o", color="0.5", markersize=4, label="one seed")
        axes.errorbar(result["gap"], rows, xerr=result["margin"], fmt="D", color=colour, label="mean, interval")
        axes.axvline(0, color="0.4", linestyle="--", linewidth=1)
        _name_rows(axes, result["run"].values.tolist(), label_of(seeds))


@dataclass(frozen=True)
class Pictures(Panel):
    """A grid of images, or vectors as stripes. With `each`, every one has its own scale, with 0 in the middle.

    Where they come in groups, such as observed and reconstructed, the first group has the real ones.
    """

    each: bool = False
    is_per_run = True

    def height(self, values: xr.DataArray) -> float:
        if values.dims[-1:] == VECTOR:
            return max(1, min(values.shape[-1], MOST_NAMED_COLUMNS) / 22)
        return min(1.1, 0.25 + values.shape[0] / values.shape[1]) if values.ndim == 5 else 1.1

    def draw(self, axes: Axes, runs: Sequence[Series]) -> None:
        values = runs[0].result[self.name]
        names = values[values.dims[0]].values if values.dims[0] in values.coords else ()
        groups = [textwrap.fill(name, GROUP_WIDTH, break_long_words=False) for name in names]
        (self._draw_vectors if values.dims[-1:] == VECTOR else self._draw_images)(axes, values, groups)
        axes.set_xlabel(label_of(values))

    def _draw_images(self, axes: Axes, values: xr.DataArray, groups: list[str]) -> None:
        grid = mosaic(values.values, self.each)
        # Enlarged here, and then smoothly shrunk by the browser, so that no grid line drops out on a narrow screen.
        zoom = math.ceil(LEAST_MOSAIC_WIDTH / grid.shape[1])
        axes.imshow(grid.repeat(zoom, 0).repeat(zoom, 1), interpolation="auto")
        axes.set(xticks=[], frame_on=False)
        axes.set_yticks(_middles(zoom * len(grid), groups), groups)

    def _draw_vectors(self, axes: Axes, values: xr.DataArray, groups: list[str]) -> None:
        """A row for each of the data's columns. Columns have unlike units, so each has its own scale."""
        vectors, names = np.ma.masked_invalid(values.values.reshape(-1, values.shape[-1])), values[VECTOR[0]].values
        if len(names) > MOST_NAMED_COLUMNS and not str(names[0]).isdecimal():  # only so many have room for a name
            shown = np.sort((-vectors.std(0)).argsort()[:MOST_NAMED_COLUMNS])
            vectors, names = vectors[:, shown], names[shown]
            axes.set_ylabel(f"the {len(names)} columns that vary most")
        if self.each or vectors.min() == 0:
            relative, meaning = vectors / abs(vectors).max(int(self.each), keepdims=True), "value / the largest"
        else:
            deviations = vectors - np.ma.median(vectors, 0)
            relative, meaning = deviations / (3 * abs(deviations).mean(0)), "below or above the row's median"
        relative = np.ma.array(relative.filled(0), mask=vectors.mask)  # a constant row was divided by 0
        palette, lowest = ("Reds", 0) if vectors.min() == 0 else ("RdBu_r", -1)
        image = axes.imshow(relative.T, palette, vmin=lowest, vmax=1, aspect="auto", interpolation="nearest")
        axes.set_facecolor("0.6")  # it shows where a value is missing
        axes.figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)), label=meaning, ticks=[-1, 0, 1])
        named = range(0, len(names), math.ceil(len(names) / MOST_NAMED_COLUMNS))
        axes.set_yticks(named, [f"{names[row]!s:.{LABEL_WIDTH}}" for row in named], size="x-small")
        axes.set_xticks(_middles(len(vectors), groups), groups, size="small")
        for border in np.linspace(0, len(vectors), len(groups) + 1)[1:-1]:
            axes.axvline(border - 0.5, color="black", linewidth=1)


class Heatmap(Panel):
    """The last two dimensions, side by side for each entry of a third."""

    is_per_run = True

    def height(self, values: xr.DataArray) -> float:
        return 0.7

    def draw(self, axes: Axes, runs: Sequence[Series]) -> None:
        values = runs[0].result[self.name]
        y, x = (values[dim] for dim in values.dims[-2:])
        titles = values[values.dims[0]].values if values.ndim == 3 else [""]
        least, most = float(values.min()), float(values.max())
        norm = LogNorm(least, most) if least > 0 and self.is_logarithmic(values.values) else Normalize(0, most)
        axes.set_axis_off()
        for index, plane in enumerate(values.values.reshape(-1, len(y), len(x))):
            part = axes.inset_axes((index / len(titles), 0, 1 / len(titles) - 0.04, 0.9))
            mesh = part.pcolormesh(x, y, plane, norm=norm, rasterized=True)
            part.set_title(titles[index], fontsize="small")
            part.set(xlabel=label_of(x) * (index == len(titles) // 2), ylabel=label_of(y) * (index == 0))
            part.tick_params(labelleft=index == 0, labelsize="small")
        _tick_decades(axes.figure.colorbar(mesh, axes.inset_axes((1, 0, 0.04, 0.9)), label=label_of(values)).ax.yaxis)


def spans_decades(values: np.ndarray) -> bool:
    """Whether a linear axis would crowd two fifths of the values into its lowest quarter."""
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() >= 0 and 0 < np.quantile(finite, 0.4) < finite.max() / 4)


def _make_logarithmic(axes: Axes, name: str, values: np.ndarray) -> None:
    """If there are zeros, the axis is linear from there to the least of the other values."""
    set_scale = getattr(axes, f"set_{name}scale")
    if (values == 0).any():
        set_scale("symlog", linthresh=10.0 ** math.floor(round(math.log10(values[values > 0].min()), 3)), linscale=0.4)
        axes.autoscale_view()
    else:
        set_scale("log")


def _tick_decades(*every_axis: Axis) -> None:
    for axis in every_axis:
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < FEW_DECADES else (1,), numticks=7))
        if "log" in axis.get_scale():  # the usual formatter writes a formula, and those are off so that names stay text
            axis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())


def _name_rows(axes: Axes, names: Sequence[str], xlabel: str) -> None:
    axes.set_yticks(range(len(names)), [textwrap.fill(name, LABEL_WIDTH) for name in names])
    axes.set(xlabel=xlabel, ylim=(len(names) - 0.4, -0.5))
    axes.locator_params("x", nbins=5)  # the names leave little room


def _middles(length: int, groups: Sequence[str]) -> list[float]:
    """Of groups that share a length of pixels equally."""
    return [(index + 0.5) * length / len(groups) - 0.5 for index in range(len(groups))]
