import numpy as np
import pytest
import torch
import xarray as xr

from pyro_eavae.diagnostics.ranking import rank
from pyro_eavae.report.mosaic import mosaic
from pyro_eavae.report.page import Section
from pyro_eavae.report.panels import Histogram, Pictures, Seeds
from pyro_eavae.results import labelled

RNG = np.random.default_rng(0)


def drawn(panel, **variables):
    (figure,) = panel.figures({"run": xr.Dataset(variables)})
    return figure.axes[0]


def test_wild_replicates_do_not_change_how_real_images_look():
    for real in (RNG.random((1, 4, 1, 6, 6)), RNG.normal(size=(1, 4, 1, 6, 6))):
        assert np.array_equal(mosaic(np.concatenate([real, 1e4 * real]))[:6], mosaic(real))


def test_a_heavy_tail_gets_a_logarithmic_axis():
    usual = 1 + RNG.random((2, 200))
    for tail, scale in ((1, "linear"), (1e4, "log")):
        usual[1, 0] = tail
        values = labelled(usual, "contrast", "source", "image")
        assert drawn(Histogram("values", by="source"), values=values).get_xscale() == scale


@pytest.mark.parametrize("lowest", [0.3, 0.01, 1e-8])
def test_a_logarithmic_axis_has_a_readable_number_of_ticks(lowest):
    widths = labelled(lowest * (1 + RNG.random(200)), "width", "image")
    axes = drawn(Histogram("widths", log=True, marks={"prior": 1}), widths=widths)
    low, high = axes.get_xlim()
    assert 2 <= sum(low <= tick <= high for tick in axes.get_xticks()) <= 8


def test_a_p_value_is_never_zero():
    result = xr.Dataset({"p": labelled(0.0, "its p-value"), "gap": labelled(0.0, "gap")})
    section = Section("test", "Test", {"run": result}, reading="p is {p}; the gap is {gap}.")
    assert section.readings() == ["run: p is below 1e-15; the gap is 0."]


def test_vectors_are_lines_on_one_scale():
    vectors = labelled([[[0.0, 1, 0]], [[0.0, 2, 0]]], "vectors", "version", "example", "dimension")
    small, large = (np.ptp(line.get_ydata()) for line in drawn(Pictures("vectors"), vectors=vectors).lines)
    assert large == pytest.approx(2 * small)


def test_a_ranking_shows_every_seed():
    result = rank({"a": torch.tensor([[1.0, 1], [3, 3]]), "b": torch.tensor([[-5.0, -5]])})
    (figure,) = Seeds("seed_gaps").figures({"all runs": result})
    places = figure.axes[0].lines[0].get_xdata()
    assert places[np.isfinite(places)].tolist() == [-1, 1, -7]
