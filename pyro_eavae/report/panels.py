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
from matplotlib.ticker import LogLocator, NullFormatter

from pyro_eavae.report.mosaic import mosaic
from pyro_eavae.report.style import colours
from pyro_eavae.results import IMAGE, VECTOR

WIDE_RANGE = 40  # a smaller ratio of the ends of a curve is clearer on a linear axis
FEW_DECADES = 300  # a logarithmic axis with a smaller ratio of its ends needs ticks between the powers of ten
LEAST_MOSAIC_WIDTH = 400  # pixels
GROUP_WIDTH, LABEL_WIDTH, AXIS_LABEL_WIDTH = 9, 24, 40  # characters
MOST_BINS, MOST_NAMED_COLUMNS = 30, 30
MOST_DECADES = 8  # of a histogram. Smaller values fall into its first bin


class Series(NamedTuple):
    """One run's part of a figure."""

    run: str
    result: xr.Dataset
    colour: str


def label_of(array: xr.DataArray) -> str:
    return str(array.attrs.get("long_name", array.name))


@dataclass(frozen=True)
class Panel:
    """`levels` and `marks` are horizontal and vertical lines, by label: a number, or the name of one in the result."""

    name: str
    levels: Mapping[str, float | str] = field(default_factory=dict, kw_only=True)
    marks: Mapping[str, float | str] = field(default_factory=dict, kw_only=True)

    @property
    def is_per_run(self) -> bool:
        """Whether runs could not be told apart on one pair of axes."""
        return False

    def height(self, result: xr.Dataset) -> float:
        """As a share of the usual figure's."""
        return 1.0

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        raise NotImplementedError

    def plot(self, axes: Axes, runs: Sequence[Series]) -> None:
        for run, result, colour in runs:
            self.draw(axes, result, run, colour)
        self.finish(axes, runs)

    def finish(self, axes: Axes, runs: Sequence[Series]) -> None:
        """The reference lines, and the legend above the axes."""
        styles = cycle(("--", ":", "-."))
        for line, wanted in ((axes.axhline, self.levels), (axes.axvline, self.marks)):
            for (label, source), style in zip(wanted.items(), styles):
                places = {float(result.get(source, source)): colour for _, result, colour in runs}
                for index, (place, colour) in enumerate(places.items()):
                    shade = colour if len(places) > 1 else "0.4"
                    line(place, color=shade, linestyle=style, linewidth=1, label=None if index else label)
        axes.set_ylabel(textwrap.fill(axes.get_ylabel(), AXIS_LABEL_WIDTH))
        title = runs[0].run if self.is_per_run else None
        if labels := axes.get_legend_handles_labels()[1]:
            columns = 2 if max(map(len, labels)) <= LABEL_WIDTH else 1
            axes.legend(title=title, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, borderaxespad=0)
        else:
            axes.set_title(title or "", fontsize="medium")


@dataclass(frozen=True)
class Curve(Panel):
    """Along the last dimension, shaded by `<name>_error` if the result has it."""

    from_zero: bool = True
    linear: bool = False  # whatever its values span

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        x = result[values.dims[-1]]
        names = [f"{run}, {name}" for name in result[values.dims[0]].values] if values.ndim == 2 else [run]
        for name, line, style in zip(names, np.atleast_2d(values), cycle(("-", "--", ":"))):
            axes.plot(x, line, style, color=colour, label=name, marker="." if len(x) <= 30 else None)
        if (error := result.get(f"{self.name}_error")) is not None:
            axes.fill_between(x, values - error, values + error, color=colour, alpha=0.25, linewidth=0)
        axes.set(xlabel=label_of(x), ylabel=label_of(values))

    def finish(self, axes: Axes, runs: Sequence[Series]) -> None:
        xs, ys = (np.concatenate(each) for each in zip(*(line.get_data() for line in axes.lines)))
        levels = [float(result.get(source, source)) for source in self.levels.values() for _, result, _ in runs]
        super().finish(axes, runs)
        if spans_decades(xs) and xs.max() > WIDE_RANGE * xs[xs > 0].min():
            _make_logarithmic(axes, "x", xs)
        if not self.linear and (ys > 0).any() and spans_decades(np.append(ys, levels)):
            _make_logarithmic(axes, "y", ys)
        elif self.from_zero:
            axes.update_datalim([(0, 0)], updatex=False)
            axes.autoscale_view()


@dataclass(frozen=True)
class Scatter(Curve):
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
    """Of each run's values or, `by` a dimension, of each of its entries. All share their bins."""

    by: str | None = None
    log: bool = False

    @property
    def is_per_run(self) -> bool:
        return self.by is not None

    def plot(self, axes: Axes, runs: Sequence[Series]) -> None:
        values = runs[0].result[self.name]
        if self.by:
            parts = list(zip(map(str, values[self.by].values), values.values, colours()))
        else:
            parts = [(run, result[self.name].values.ravel(), colour) for run, result, colour in runs]
        pooled = np.concatenate([part for _, part, _ in parts]).astype("f8")
        bins = min(MOST_BINS, math.ceil(2 * math.sqrt(len(pooled))))
        is_log = (self.log or spans_decades(pooled)) and (pooled > 0).any()
        if is_log:
            logs = np.log10(pooled[np.isfinite(pooled) & (pooled > 0)])
            edges = 10 ** np.histogram_bin_edges(logs.clip(min=logs.max() - MOST_DECADES), bins)
        else:
            edges = np.histogram_bin_edges(pooled[np.isfinite(pooled)], bins)
        for name, part, colour in parts:
            counts = np.histogram(part[np.isfinite(part)].astype("f8").clip(edges[0], edges[-1]), edges)[0]
            shares = counts / max(1, counts.sum())
            axes.stairs(shares, edges, color=colour, label=name)
            axes.stairs(shares, edges, color=colour, fill=True, alpha=0.15)
        axes.set(xlabel=label_of(values), ylabel="share")
        self.finish(axes, runs)
        if is_log:
            _make_logarithmic(axes, "x", edges)


@dataclass(frozen=True)
class Dots(Panel):
    """One value per category, with a bar between the two variables of `interval`."""

    interval: tuple[str, str] | None = None

    def plot(self, axes: Axes, runs: Sequence[Series]) -> None:
        (dim,) = runs[0].result[self.name].dims
        names = list(dict.fromkeys(str(name) for _, result, _ in runs for name in result[dim].values))
        for index, (run, result, colour) in enumerate(runs):
            places = np.array([names.index(str(name)) for name in result[dim].values])
            places = places + 0.5 * ((index + 0.5) / len(runs) - 0.5)  # side by side, so that none hides another
            axes.plot(places, result[self.name], "o", color=colour, label=run)
            if self.interval:
                low, high = (result[name] for name in self.interval)
                axes.vlines(places, low, high, color=colour)
        axes.update_datalim([(0, 0)], updatex=False)
        slant = {"rotation": 30, "ha": "right"} if len(names) > 3 else {}
        axes.set_xticks(range(len(names)), names, **slant)  # type: ignore[arg-type]
        axes.set(xlim=(-0.5, len(names) - 0.5), ylabel=label_of(runs[0].result[self.name]))
        self.finish(axes, runs)


class PerRunPanel(Panel):
    """A kind of figure that has room for only one run."""

    is_per_run = True


@dataclass(frozen=True)
class Pictures(PerRunPanel):
    """A grid of images, or vectors as stripes. With `each`, every one has its own scale, with 0 in the middle.

    Where they come in groups, such as observed and reconstructed, the first group has the real ones.
    """

    each: bool = False

    def height(self, result: xr.Dataset) -> float:
        values = result[self.name]
        if values.dims[-1:] == VECTOR:
            return max(1, min(values.shape[-1], MOST_NAMED_COLUMNS) / 22)
        return min(1.1, 0.25 + values.shape[0] / values.shape[1]) if values.ndim > len(IMAGE) + 1 else 1.1

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        is_vector = values.dims[-1:] == VECTOR
        is_grouped = values.ndim == len(VECTOR if is_vector else IMAGE) + 2 and values.dims[0] in result.coords
        groups: list[str] = result[values.dims[0]].values.tolist() if is_grouped else []
        (self._draw_vectors if is_vector else self._draw_images)(axes, values, groups)

    def _draw_images(self, axes: Axes, values: xr.DataArray, groups: list[str]) -> None:
        grid = mosaic(values.values, self.each)
        # Enlarged here, and then smoothly shrunk by the browser, so that no grid line drops out on a narrow screen.
        zoom = math.ceil(LEAST_MOSAIC_WIDTH / grid.shape[1])
        axes.imshow(grid.repeat(zoom, 0).repeat(zoom, 1), interpolation="auto")
        axes.set(xlabel=label_of(values), xticks=[], frame_on=False)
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
        image = axes.imshow(relative.T, "RdBu_r", vmin=-1, vmax=1, aspect="auto", interpolation="nearest")
        axes.set_facecolor("0.6")  # it shows where a value is missing
        axes.figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)), label=meaning, ticks=[-1, 0, 1])
        named = range(0, len(names), math.ceil(len(names) / MOST_NAMED_COLUMNS))
        axes.set_yticks(named, [f"{names[row]!s:.{LABEL_WIDTH}}" for row in named], size="x-small")
        wrapped = [textwrap.fill(name, GROUP_WIDTH, break_long_words=False) for name in groups]
        axes.set_xticks(_middles(len(vectors), groups), wrapped, size="small")
        for border in np.linspace(0, len(vectors), len(groups) + 1)[1:-1]:
            axes.axvline(border - 0.5, color="black", linewidth=1)
        axes.set_xlabel(label_of(values))


class Seeds(PerRunPanel):
    """A ranking: a row for each variant, a dot for each of its seeds, and the interval of its mean."""

    def height(self, result: xr.Dataset) -> float:
        return 0.4 + 0.12 * result.sizes["run"]

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        seeds, rows = result[self.name], np.arange(result.sizes["run"])
        heights = rows[:, None] + np.linspace(0.12, 0.24, seeds.shape[1])  # so that equal seeds do not hide each other
        axes.plot(seeds.values.ravel(), heights.ravel(), "o", color="0.5", markersize=4, label="one seed")
        axes.errorbar(result["gap"], rows, xerr=result["margin"], fmt="D", color=colour, label="mean, interval")
        axes.axvline(0, color="0.4", linestyle="--", linewidth=1)
        axes.set_yticks(rows, [textwrap.fill(name, LABEL_WIDTH) for name in result["run"].values])
        axes.set(xlabel=label_of(seeds), ylim=(len(rows) - 0.4, -0.5))


class Heatmap(PerRunPanel):
    """The last two dimensions, side by side for each entry of a third."""

    def draw(self, axes: Axes, result: xr.Dataset, run: str, colour: str) -> None:
        values = result[self.name]
        y, x = (result[dim] for dim in values.dims[-2:])
        titles = result[values.dims[0]].values if values.ndim == 3 else [""]
        axes.set_axis_off()
        for index, plane in enumerate(values.values.reshape(-1, len(y), len(x))):
            part = axes.inset_axes((index / len(titles), 0, 0.94 / len(titles), 0.9))
            mesh = part.pcolormesh(x, y, plane, vmin=0, vmax=float(values.max()), rasterized=True)
            part.set_title(titles[index], fontsize="small")
            part.set(xlabel=label_of(x) * (index == len(titles) // 2), ylabel=label_of(y) * (index == 0))
            part.tick_params(labelleft=index == 0)
        axes.figure.colorbar(mesh, axes.inset_axes((1, 0, 0.04, 0.9)), label=label_of(values))


def spans_decades(values: np.ndarray) -> bool:
    """Whether a linear axis would crowd two fifths of the values into its lowest quarter."""
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() >= 0 and 0 < np.quantile(finite, 0.4) < finite.max() / 4)


def _make_logarithmic(axes: Axes, name: str, values: np.ndarray) -> None:
    """If there are zeros, the axis is linear from there to the least of the other values."""
    axis = getattr(axes, f"{name}axis")
    if (values == 0).any():
        decade = 10.0 ** math.floor(round(math.log10(values[values > 0].min()), 3))
        getattr(axes, f"set_{name}scale")("symlog", linthresh=decade, linscale=0.4)
        axes.autoscale_view()
    else:
        axes.set(**{f"{name}scale": "log"})
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < FEW_DECADES else (1,), numticks=7))
    # The usual formatter writes a formula, and those are off so that names stay text.
    axis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())


def _middles(length: int, groups: Sequence[str]) -> list[float]:
    """Of groups that share a length of pixels equally."""
    return [(index + 0.5) * length / len(groups) - 0.5 for index in range(len(groups))]
