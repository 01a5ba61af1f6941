import io
import re

import matplotlib
import numpy as np
import pytest
import torch
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.text import Text

import pyro_eavae as ea
from pyro_eavae.diagnostics.ranking import rank
from pyro_eavae.report.mosaic import mosaic
from pyro_eavae.report.panels import Curve, Histogram, Histograms, Pictures, Seeds
from pyro_eavae.report.section import Section
from pyro_eavae.results import labelled

RNG = np.random.default_rng(0)


def drawn(panel, coords=None, **variables):
    (figure,) = Section("test", "Test", {"run": xr.Dataset(variables, coords)}, [panel]).figures.values()
    return figure.axes[0]


def widths_section(**options):
    def result(width):
        curve = labelled(width * np.array([1, 1.1, 1.3]), "posterior width", "blur")
        return xr.Dataset({"width": curve, "ratio": labelled(width, "a ratio")}, {"blur": [0, 1, 2]})

    results = {"costs $5_$": result(0.05), "twin": result(0.04)}
    return Section("blur", "Blur", results, [Curve("width", levels={"prior": 1})], **options)


def test_wild_replicates_do_not_change_how_real_images_look():
    for real in (RNG.random((1, 4, 1, 6, 6)), RNG.normal(size=(1, 4, 1, 6, 6))):
        assert np.array_equal(mosaic(np.concatenate([real, 1e4 * real]))[:6], mosaic(real))


def test_histograms_share_their_bins_and_a_heavy_tail_gets_a_logarithmic_axis():
    values = np.array([[1], [1.5]]) + RNG.random((2, 200))
    for tail, scale in ((2, "linear"), (1e4, "log")):
        values[1, 0] = tail
        sources = {"source": ["observed", "replicated"]}
        axes = drawn(Histograms("values"), sources, values=labelled(values, "contrast", "source", "image"))
        assert axes.get_xscale() == scale
        assert len({tuple(steps.get_data().edges) for steps in axes.patches}) == 1
        assert [steps.get_data().values.sum() for steps in axes.patches] == pytest.approx([1] * len(axes.patches))


def test_widths_far_below_the_priors_do_not_lie_flat():
    (axes,) = widths_section().figures["width"].axes
    heights = (axes.transData + axes.transAxes.inverted()).transform(axes.lines[0].get_xydata())[:, 1]
    assert np.ptp(heights) > 0.05  # on a linear axis it is 0.015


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


def test_vectors_show_their_columns_by_name_whatever_their_units():
    values = RNG.normal(size=(2, 4, 3))
    values[0, 0, 0] = np.nan
    coords = {"dimension": ["age", "area", "$x_$"], "version": ["observed", "replicate"]}
    first, second = (
        drawn(Pictures("vectors"), coords, vectors=labelled(each, "vectors", "version", "example", "dimension"))
        for each in (values, values * [1, 1e4, 1] + [0, 0, 50])
    )
    assert [label.get_text() for label in first.get_yticklabels()] == coords["dimension"]
    assert np.ma.allclose(first.images[0].get_array(), second.images[0].get_array())
    assert first.images[0].get_array().mask.sum() == 1


def test_of_many_named_columns_those_that_vary_most_are_shown():
    counts = RNG.poisson(np.where(np.arange(300) % 10, 0.5, 500), (4, 300)).astype("f4")
    names = [f"gene {number}" for number in range(300)]
    axes = drawn(Pictures("counts"), {"dimension": names}, counts=labelled(counts, "counts", "example", "dimension"))
    assert [label.get_text() for label in axes.get_yticklabels()] == names[::10]


def test_a_ranking_shows_every_seed():
    result = rank({"a": torch.tensor([[1.0, 1], [3, 3]]), "b": torch.tensor([[-5.0, -5]])})
    places = drawn(Seeds("seed_gaps"), **result.variables).lines[0].get_xdata()
    assert places[np.isfinite(places)].tolist() == [-1, 1, -7]


def test_figures_follow_the_settings_that_the_user_has_made():
    section, before = widths_section(), matplotlib.rcParams["svg.fonttype"]
    section.figures["width"]  # an earlier look must not fix the style
    style = {"font.family": "serif", "font.size": 14, "figure.figsize": (3, 2)}
    with matplotlib.rc_context(style | {"axes.prop_cycle": matplotlib.cycler(color=["red", "green"])}):
        figure = section.figures["width"]
    assert {text.get_family()[0] for text in figure.findobj(Text)} == {"serif"}
    assert figure.axes[0].xaxis.label.get_size() == 14
    assert figure.get_size_inches().tolist() == [3, 2]
    assert [line.get_color() for line in figure.axes[0].lines[:2]] == ["#ff0000", "#008000"]
    assert matplotlib.rcParams["svg.fonttype"] == before


def test_text_stays_text_when_the_user_saves_a_figure():
    figure, svg, pdf = widths_section().figures["width"], io.StringIO(), io.BytesIO()
    figure.savefig(svg, format="svg")
    figure.savefig(pdf, format="pdf")
    assert {"posterior width", "costs $5_$"} <= set(re.findall(r">([^<]*)</text>", svg.getvalue()))
    assert b"/CIDFontType2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()


def test_a_notebook_shows_a_figure_without_pyplot():
    assert widths_section().figures["width"]._repr_png_().startswith(b"\x89PNG")


def test_a_figure_can_be_drawn_on_the_users_axes():
    figure = Figure()
    left, right = figure.subplots(1, 2)
    widths_section().plot("width", right)
    assert not left.lines and right.lines[1].get_ydata()[0] == 0.04
    figure.savefig(io.BytesIO(), format="pdf")
    with pytest.raises(ea.EavaeError, match=r"It has \['width'\]"):
        widths_section().plot("height", left)


def test_a_sections_numbers_are_a_data_frame():
    assert widths_section().table["ratio"].to_dict() == {"costs $5_$": 0.05, "twin": 0.04}
    by_domain = xr.Dataset({"width": labelled([0.1, 0.3], "width", "domain")}, {"domain": ["digits", "x-rays"]})
    assert Section("domains", "", {"twin": by_domain}).table.loc[("twin", "x-rays"), "width"] == 0.3
    ranking = rank({"a": torch.tensor([1.0, 2]), "b": torch.tensor([-5.0, -4])})
    assert Section("ranking", "", {"all runs": ranking}).table["gap"].to_dict() == {"a": 0, "b": -6}


@pytest.mark.parametrize(("kind", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF"), ("png", b"\x89PNG")])
def test_figures_are_saved_in_the_format_that_was_asked_for(kind, start, tmp_path):
    report = ea.Report("A title", [], [widths_section()])
    report.save("out", figure_format="png")
    report.save("out", figure_format=kind)
    (file,) = tmp_path.glob("out/figures/[!.]*")
    assert file.name == f"blur-width.{kind}" and file.read_bytes().startswith(start)
    with pytest.raises(ea.EavaeError, match="one of svg, pdf, png"):
        report.save("out", figure_format="gif")


@pytest.mark.usefixtures("no_figures")
def test_a_page_begins_with_its_verdicts():
    report = ea.Report("A title", ["First."], [widths_section(verdicts=["Second."])], about=["What it is."])
    page = report.html()
    assert page.index("First.") < page.index("Second.") < page.index("What it is.") < page.index("<section")
