"""The model that ICA or factor analysis starts from is the one that made the data."""

import math

import pyro.distributions as dist
import pytest
import torch

import pyro_eavae as ea
from pyro_eavae.models.parts import usual_scale
from pyro_eavae.training import ica, loop
from pyro_eavae.training.planning import make_plan

LENGTHS, NOISE = torch.tensor([1.0, 1.6, 2.5]), torch.linspace(0.3, 0.9, 12)
UNIT_SD = 2.5
PRIORS = {"scale_prior": dist.LogNormal(1.0, 0.8), "latent_prior": dist.Laplace(0.0, UNIT_SD / 2**0.5)}


@pytest.fixture(autouse=True)
def in_fp32(monkeypatch):
    monkeypatch.setattr(ica, "has_bf16", lambda _: False)


def sparse(count, units=3):
    return dist.Laplace(0.0, 0.5**0.5).sample((count, units))


def axes(columns=12, units=3):
    return torch.linalg.qr(torch.randn(columns, units)).Q


def as_data(x, covariates=None):
    """The held-out rows are unlike the others, and must play no part."""
    held_out = 5 + torch.randn(2, 10, *x.shape[1:])
    known = {} if covariates is None else {"train": covariates, "val": covariates[:10], "test": covariates[:10]}
    return ea.Data(x, *held_out, covariates=known, pixel_range=(-9, 9) if x.dim() > 2 else None)


def started(data, name="lognormal-laplace", **options):
    vae = ea.build(name, data, **{"network": "dense", "latents": 4} | PRIORS | options)
    ica.warm_start(vae, data)
    return vae


def assert_same_columns(found, planted, tolerance):
    """In any order, and with any signs."""
    distances = torch.cdist(planted.T, torch.cat([found, -found], 1).T).amin(1)
    assert (distances < tolerance * planted.norm(dim=0)).all(), distances / planted.norm(dim=0)


def loadings(vae, s, **known):
    """What one sd of each unit adds to an observation."""
    z, s = UNIT_SD * torch.eye(vae.architecture.units), torch.full((vae.architecture.units,), s)
    return (vae.decode(z, s, **known) - vae.decode(0 * z, s, **known)).flatten(1).T


@pytest.mark.parametrize("is_large", [False, True])
def test_ica_finds_the_planted_filters_in_the_units_of_both_priors(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(ica, "MOST_PIXELS_IN_FULL", 50)
    monkeypatch.setattr(ica, "BATCH", 2000)
    filters = axes(64, 24) * torch.linspace(1, 2.5, 24)
    x = (sparse(6000, 24) @ filters.T + 0.25 * torch.randn(6000, 64)).view(-1, 1, 8, 8)
    vae = started(as_data(x), sigma=0.1, latents=25)
    assert_same_columns(loadings(vae, usual_scale(vae.scale, vae.architecture)), filters, 0.2)
    assert not vae.decoder.bias.any()


def test_each_filter_is_as_long_as_the_data_is_wide_along_it_and_spare_ones_are_silent():
    x = (sparse(1000) @ torch.randn(3, 12)).view(-1, 1, 3, 4)
    sds = torch.tensor([0.5, 1, 2, 3, 4])
    prior = dist.Normal(0.0, sds)
    vae = started(as_data(x), "vae-normal", sigma=0.1, latents=5, scale_prior=None, latent_prior=prior)
    filters, spare = vae.decoder.weight.detach().split([3, 2], 1)
    directions = filters / filters.norm(dim=0)
    torch.testing.assert_close(directions.T @ directions, torch.eye(3), atol=1e-4, rtol=0)
    widths = (x.flatten(1) @ directions).square().mean(0).sqrt()
    torch.testing.assert_close(filters.norm(dim=0) * sds[:3], widths, rtol=1e-3, atol=0)
    assert spare.abs().max() < 1e-5


def test_with_few_units_the_strongest_directions_get_them():
    filters = axes() * LENGTHS
    vae = started(as_data((sparse(3000) @ filters.T).view(-1, 1, 3, 4)), sigma=0.1, latents=3)
    assert (filters[:, 0] @ vae.decoder.weight).abs().max() < 0.05 * vae.decoder.weight.norm(dim=0).min()


def test_what_covariates_explain_gets_no_filter():
    filters, known, effects = axes() * LENGTHS, torch.randn(3000, 2), 3 * torch.randn(2, 12)
    vae = started(as_data((sparse(3000) @ filters.T + known @ effects).view(-1, 1, 3, 4), known), sigma=0.1)
    found = loadings(vae, usual_scale(vae.scale, vae.architecture), covariates=known[:3])
    assert (found - filters @ filters.pinverse() @ found).norm() < 0.05 * found.norm()
    assert found.norm().item() == pytest.approx(filters.norm().item(), rel=0.05)


def test_holes_are_not_taken_for_zeros():
    pattern = torch.tensor([1.0, -1]).repeat(6)
    x = 15 + torch.randn(1000, 1) * pattern
    data = as_data(x.where(torch.rand_like(x) > 0.1, torch.nan).view(-1, 1, 3, 4))
    found = started(data, sigma=0.1, background=15.0, latents=2).decoder.weight.flatten()
    assert torch.cosine_similarity(found, pattern, 0).abs() > 0.99


def test_a_mean_field_encoder_starts_as_the_inverse_of_the_decoder():
    x = (sparse(500) @ torch.randn(3, 12)).view(-1, 1, 3, 4)
    vae = started(as_data(x), sigma=0.1, encoder="mean-field", hidden=(9, 7), reads_contrast=False)
    z = vae.posterior(x[:9], refine=False).z_mean
    back = vae.decode(z, torch.full((9,), usual_scale(vae.scale, vae.architecture)))
    torch.testing.assert_close(back, x[:9], atol=1e-3, rtol=1e-3)


def test_a_varying_contrast_does_not_hide_the_sparse_directions():
    filters = axes(49, 49)
    x = sparse(8000, 49) @ filters.T * torch.randn(8000, 1).exp()
    found = started(as_data(x.view(-1, 1, 7, 7)), sigma=0.1, latents=50).decoder.weight.detach()
    assert (filters.T @ (found / found.norm(dim=0))).abs().amax(1).mean() > 0.9


@pytest.mark.parametrize(("units", "spread"), [(3, 0.0), (10, 0.3), (10, 1.2)])
def test_few_sources_are_found_whether_or_not_their_contrast_varies(units, spread):
    planted = axes(16, units)
    x = (spread * torch.randn(3000, 1)).exp() * sparse(3000, units) @ planted.T
    found = started(as_data(x), latents=units + 1, likelihood="normal").decoder.weight.detach()
    assert (planted.T @ (found / found.norm(dim=0))).abs().amax(1).mean() > 0.95


def test_weights_that_were_set_are_not_started_again():
    data = as_data(torch.randn(50, 1, 2, 2))
    vae = ea.build("vae-normal", data, network="dense", latents=2, sigma=0.1)
    vae.decoder.weight.data += 1
    before = vae.decoder.weight.detach().clone()
    assert (
        loop.first_checkpoint(vae, data, make_plan(vae, data, warm_start=True)).weights["decoder.weight"].equal(before)
    )


@pytest.mark.parametrize("options", [{}, {"encoder": "mean-field"}, {"background": 2.0}], ids=str)
def test_a_table_starts_at_its_planted_model_for_the_median_scale(options):
    units = torch.logspace(-2, 2, 12) if "background" not in options else torch.full((12,), 3.0)
    filters, effects = NOISE[:, None] * axes() * 3 * LENGTHS, 3 * torch.randn(1, 12)
    known = 4 * torch.rand(2500, 1) ** 4
    x = units * (3 + known @ effects + sparse(2500) @ filters.T + NOISE * torch.randn(2500, 12))
    vae = started(as_data(x, known), "lognormal-normal", latent_prior=dist.Normal(0.0, UNIT_SD), **options)
    median = math.e
    assert (vae.likelihood.sigma.detach() / units).numpy() == pytest.approx(NOISE.numpy(), rel=0.12)
    assert_same_columns(loadings(vae, median, covariates=known[:3]) / units[:, None], filters, 0.17)
    means = vae.decode(torch.zeros(2, 3), torch.full((2,), median), covariates=torch.tensor([[0.0], [2.0]])) / units
    torch.testing.assert_close(means, 3 + torch.tensor([[0.0], [2.0]]) @ effects, atol=0.35, rtol=0)


def test_a_tables_factors_are_turned_to_its_sparse_sources():
    filters = axes(48, 24) * torch.linspace(2, 8, 24)
    x = sparse(3000, 24) @ filters.T + torch.randn(3000, 48) / 2
    assert_same_columns(loadings(started(as_data(x), latents=25), math.e), filters, 0.3)
