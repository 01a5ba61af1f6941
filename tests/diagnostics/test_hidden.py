"""The check that hides values, and the structured likelihood of pictures that it was made to judge."""

import pytest
import torch
from torch.nn.functional import avg_pool2d

import pyro_eavae as ea
from pyro_eavae.diagnostics import hidden
from pyro_eavae.diagnostics.hidden import hidden_check

SIDE = 16


def textures(count):
    """A common slope, smooth random fields of which a few latents can draw only a part, and a camera's noise."""
    noise, grain = torch.randn(2, count, 1, SIDE + 6, SIDE + 6, generator=torch.Generator().manual_seed(0))
    fields = avg_pool2d(avg_pool2d(noise, 4, stride=1), 4, stride=1)
    return torch.linspace(0.2, 0.8, SIDE) + 0.8 * fields + 0.01 * grain[..., :SIDE, :SIDE]


@pytest.fixture(scope="module")
def data():
    return ea.Data(*textures(900).split([600, 220, 80]))


def trained(data, **options):
    vae = ea.build("lognormal-normal", data, latents=5, hidden=(8, 8), **options)
    return ea.fit(vae, data, steps=200, check_every=20, detector=False).vae


@pytest.fixture(scope="module")
def vae(data):
    return trained(data)


@pytest.mark.filterwarnings("ignore:Refinement did not converge")
def test_the_default_model_of_pictures_passes_and_white_noise_fails(data, vae):
    ours, white = (hidden_check(each, data.observations("test")) for each in (vae, trained(data, likelihood="normal")))
    assert ours["verdict"].values.tolist() == [hidden.HOLDS, hidden.HOLDS]
    assert ours["coverage"].values == pytest.approx(0.9, abs=0.07)
    assert white["verdict"].sel(quantity="the region's mean") == hidden.TOO_NARROW
    assert white["coverage"].sel(quantity="the region's mean") < 0.6
    assert ours["rms_error"] < 0.7 * white["rms_error"]


def test_noise_widens_the_posterior_and_any_flat_picture_is_a_blank(data, vae):
    x = data.test[:16]
    clean, noisy = vae.posterior(x), vae.posterior(x + torch.randn_like(x))
    assert noisy.width.mean() > 1.1 * clean.width.mean()
    assert ((clean.z_mean - noisy.z_mean).abs() < 1.645 * clean.z_std.hypot(noisy.z_std)).float().mean() > 0.85
    flat = torch.tensor([0, 0.5, 1]).reshape(3, 1, 1, 1).expand(3, 1, SIDE, SIDE)
    assert vae.posterior(flat).width.min() > max(0.7, 3 * clean.width.mean())
    torch.testing.assert_close(vae.reconstruct(flat).mean((1, 2, 3)), flat[:, 0, 0, 0])


def test_impute_keeps_what_was_seen_and_ignores_what_was_hidden(data, vae):
    x, seen = data.test[:3], torch.rand(3, 1, SIDE, SIDE) < 0.7
    draws = []
    for given in ({"x": x, "mask": seen}, {"x": x.where(seen, torch.nan)}):
        torch.manual_seed(0)
        draws.append(vae.impute(**given, count=8))
    assert draws[0].equal(draws[1])
    assert draws[0][:, seen].equal(x[seen].expand(8, -1))
    assert (draws[0].mean(0) - x)[~seen].std() < 0.03


def test_a_run_that_stops_while_its_noise_is_white_still_gets_its_spectrum(data):
    vae = ea.build("lognormal-normal", data, latents=5, hidden=(8, 8))
    ea.fit(vae, data, steps=1000, check_every=5, callback=lambda _: True, detector=False, tuned=False)
    residual = vae.x_given(torch.zeros(200, 4), torch.zeros(200)).sample()
    assert residual.diff(dim=-1).std() < 0.6 * residual.std()  # white noise would give 1.4


def test_the_residual_is_small_where_pictures_are_always_black():
    x = textures(300)
    x[..., :4, :] = x[..., -4:, :] = x[..., :4] = x[..., -4:] = 0
    data = ea.Data(*x.split([200, 80, 20]))
    corner, middle = torch.ones(2, 1, 1, SIDE, SIDE, dtype=torch.bool)
    corner[..., :3, :3], middle[..., 6:9, 6:9] = False, False
    vae = ea.build("lognormal-normal", data, latents=5, hidden=(8, 8))
    noise = vae.x_given(torch.zeros(100, 4), torch.zeros(100))
    sds = [noise.fill(data.test[:1], seen).std(0).max() for seen in (corner, middle)]
    assert sds[0] < 0.3 * sds[1]


def test_counts_are_inside_as_often_as_continuous_values():
    draws = torch.poisson(torch.full((hidden.DRAWS + 1, 20_000), 0.3))
    assert hidden._is_inside(draws[1:] - draws[0]).float().mean() == pytest.approx(0.9, abs=0.01)
    assert hidden._is_inside(draws[1:] - 3 * draws[0]).float().mean() < 0.8


@pytest.mark.parametrize(
    ("share", "groups", "verdict"),
    [(0.9, 200, "hold"), (0.6, 200, "too narrow"), (1.0, 200, "too wide"), (0.9, 4, "cannot tell")],
)
def test_a_verdict_needs_enough_unrelated_observations(share, groups, verdict):
    inside = (torch.arange(200) < 200 * share).float()
    _, low, high = hidden._coverage(inside, torch.arange(200) * groups // 200)
    assert hidden.verdict(low, high) == verdict
