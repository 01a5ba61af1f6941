"""Explaining away on a user's images: faint and blank ones, and those with holes."""

import pytest
import scipy.stats
import torch
from helpers import random_data

import pyro_eavae as ea
from pyro_eavae.observations import Observations
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.planning import make_plan


def test_the_scale_follows_fading_and_a_blank_image_gives_the_prior(own_run):
    x, factors = own_run.load_data().test[:20], torch.tensor([1, 0.3, 0.1, 0.03, 0])
    found = [own_run.vae.posterior(0.5 + factor * (x - 0.5), refine=False) for factor in factors]
    scales, variances = torch.cat([q.s_mean for q in found[:-1]]), [q.z_std.square().mean() for q in found]
    assert scipy.stats.spearmanr(scales, factors[:-1].repeat_interleave(20)).statistic > 0.9
    assert variances == sorted(variances)
    assert variances[0] < 0.2
    assert variances[-1] == pytest.approx(1, abs=0.1)
    assert "does not explain a blank" not in str(ea.analyze(own_run, only="contrast"))


def test_the_report_fades_the_test_images_where_none_is_faint(own_run, trained):
    (result,) = ea.analyze(own_run, only="contrast")["contrast"].results.values()
    curve = result["faded_variance"].values
    assert curve[0] == pytest.approx(result["blank"].item())
    assert curve[-1] == pytest.approx(result["noise_variance"].mean().item(), rel=0.05)
    assert "faded_variance" not in ea.analyze(trained, only="contrast")["contrast"].results[trained.name]


def test_a_run_that_does_not_explain_a_blank_image_away_says_so(own_run):
    run = ea.load(own_run.path)
    run.vae.encoder.contrast = None  # which leaves the network alone, as sure of a blank image as of any
    report = ea.analyze(run, only="contrast")
    assert "does not explain a blank" in str(report)
    assert "Try more --steps" in str(report)


@pytest.mark.filterwarnings("ignore:The paper has no row")
def test_the_papers_preset_does_none_of_this():
    data = random_data((1, 8, 8))
    vae = ea.build("lognormal-normal", data, preset="paper")
    assert not vae.architecture.reads_contrast
    assert make_plan(vae, data).fading == 0


def test_a_decoder_that_starts_worse_than_nothing_does_not_take_the_scale_to_zero(own_run):
    data = own_run.load_data()
    vae = ea.build("lognormal-normal", data, hidden=(16, 32, 32))
    vae.decoder.layers[-1].bias.data.fill_(0.2)  # the digits lie on black, below the background
    ea.fit(vae, data, steps=80, rate_schedule="constant", tuned=False)
    assert vae.posterior(data.test, refine=False).s_mean.min() > 0.01


@pytest.mark.parametrize("fixture", ["own_run", "trained"])
def test_a_hole_widens_the_posterior_whatever_it_holds(request, fixture):
    run = request.getfixturevalue(fixture)
    x = run.load_data().test[:200]
    x = x[x.std((1, 2, 3)).argsort()[-20:]]
    seen = torch.ones(x.shape[-2:], dtype=torch.bool)
    seen[:, : x.shape[-1] // 2] = False
    holed = run.vae.posterior(x.where(seen, torch.nan), mask=seen, refine=False)
    assert (holed.width > run.vae.posterior(x, refine=False).width).all()
    assert holed.z_mean.equal(run.vae.posterior(x, mask=seen, refine=False).z_mean)
    assert run.vae.posterior(x, mask=torch.tensor(False), refine=False).width == pytest.approx(torch.ones(20), abs=0.05)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_faded_vectors_get_noise_in_the_datas_own_units(unit):
    data = ea.Data(*(unit * torch.randn(600, 8)).split([400, 100, 100]))
    vae = ea.build("gamma-laplace", data, sigma=0.3 * unit)
    blanks = Observations(vae.queries.background.expand(4000, -1))
    noise = Objective(vae, blanks[:3], fading=1.0)._faded(blanks).values - vae.queries.background
    assert noise.std() == pytest.approx(0.3 * unit / 6**0.5, rel=0.1)  # half get a uniform share of σ
