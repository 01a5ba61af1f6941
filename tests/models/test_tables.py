"""Tables as researchers hold them: unlike units, wild and missing values, and real counts."""

import mpmath
import numpy as np
import pyro.distributions as dist
import pytest
import scipy.sparse
import scipy.stats
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import FactorAnalysis

import pyro_eavae as ea
from pyro_eavae.distributions.counts import Counts
from pyro_eavae.distributions.student_t import DiagonalStudentT
from pyro_eavae.models.guides.factor import ridge_scores

NOISE = torch.linspace(0.1, 0.6, 12)
UNITS = torch.logspace(-4, 4, 12)


def split(x):
    return ea.Data(*x.tensor_split([len(x) * 7 // 10, len(x) * 8 // 10]))


def fit(data, steps, model="lognormal-normal", detector=False, out=None, **options):
    return ea.fit(ea.build(model, data, **options), data, steps=steps, detector=detector, out=out)


def planted(rows=1000):
    """Three factors in 12 columns, without and with their noise."""
    clean = torch.randn(rows, 3) @ torch.randn(3, 12)
    return clean, clean + NOISE * torch.randn(rows, 12)


def with_holes(x):
    return x.masked_fill(torch.rand(x.shape) < 0.2, torch.nan)


def test_the_noise_is_scipys_multivariate_t_also_under_a_mask():
    loc, scale, x = torch.randn(4, 5), torch.rand(5) + 0.1, torch.randn(4, 5)
    noise, seen = DiagonalStudentT(torch.tensor(6.5), loc, scale), torch.ones(4, 5).tril().bool()
    for mask in (torch.ones_like(seen), seen):
        expected = [
            scipy.stats.multivariate_t(centre[kept], scale[kept].square().diag(), df=6.5).logpdf(row[kept])
            for row, centre, kept in zip(x, loc, mask)
        ]
        found = noise.marginal(mask).expand((2, 4)).log_prob(x.where(mask, torch.nan))
        assert found[1].numpy() == pytest.approx(expected, rel=1e-5)


def test_draws_of_the_noise_share_a_level_which_seen_values_tell():
    noise = DiagonalStudentT(torch.tensor(8.0), torch.ones(20_000, 3), torch.tensor([1.0, 2.0, 3.0]))
    assert noise.sample().var(0).numpy() == pytest.approx(noise.variance[0].numpy(), rel=0.05)
    x, seen = torch.tensor([11.0, 1.0, torch.nan]).expand(20_000, 3), torch.tensor([True, True, False])
    drawn = noise.fill(x, seen)
    assert drawn[:, :2].equal(x[:, :2])
    given_the_seen = scipy.stats.t(8 + 2, 1, 3 * np.sqrt((8 + 10**2) / (8 + 2)))
    assert scipy.stats.kstest(drawn[:, 2], given_the_seen.cdf).pvalue > 0.01


def test_ridge_scores_solve_each_rows_own_system():
    filters, seen = 5 * torch.randn(9, 4), (torch.rand(6, 9) < 0.7).float()
    rows = torch.randn(6, 9) * seen
    exact = torch.linalg.solve((filters.T * seen[:, None]) @ filters + torch.eye(4), rows @ filters)
    torch.testing.assert_close(ridge_scores(rows, filters, seen, 12), exact, atol=1e-4, rtol=1e-3)


def test_a_real_table_gets_a_higher_density_than_from_factor_analysis():
    x = torch.tensor(load_breast_cancer().data).float()[torch.randperm(569)]
    data = split(x)
    mean, sd = data.train.mean(0), data.train.std(0)
    theirs = FactorAnalysis(7).fit((data.train - mean) / sd).score((data.test - mean) / sd) - sd.log().sum()
    ours, one_sigma = (
        ea.log_likelihood(fit(data, 100, latents=7, likelihood=name).vae, data.test, 3, 2).mean()
        for name in (None, "normal")
    )
    assert ours > theirs + 2
    assert one_sigma < theirs - 10


@pytest.mark.parametrize("model", ["lognormal-normal", "vae-laplace"])
def test_a_columns_units_do_not_matter(model):
    _, x = planted()
    plain, scaled = (fit(split(values), 40, model, latents=4) for values in (x, UNITS * (x + 5)))
    assert scaled.metrics.val_loss.min() - UNITS.log().sum() == pytest.approx(plain.metrics.val_loss.min(), abs=0.1)
    torch.testing.assert_close(scaled.vae.likelihood.sigma / UNITS, plain.vae.likelihood.sigma, rtol=0.02, atol=0)


def test_a_row_that_is_far_off_in_the_smallest_column_is_flagged():
    data = split(UNITS * planted()[1])
    run, moved = fit(data, 60, latents=4, detector=True), data.test[:50].clone()
    moved[:, 0] += 100 * data.train[:, 0].std()
    assert ea.score(run, moved)["flagged"].all()
    assert ea.score(run, data.test)["flagged"].mean() < 0.1


@pytest.mark.parametrize("has_holes", [False, True])
def test_a_wild_value_spoils_neither_the_noise_nor_the_factors(has_holes):
    clean, x = planted()
    spoiled = with_holes(x) if has_holes else x.clone()
    spoiled[3, 5] = -9999
    vae = fit(split(spoiled), 200, latents=4).vae
    assert vae.likelihood.sigma.detach().numpy() == pytest.approx(NOISE.numpy(), abs=0.1)
    assert (vae.reconstruct(x[800:], refine=False) - clean[800:]).square().mean().sqrt() < 0.2


def test_constant_rare_and_repeated_columns_keep_the_density_bounded():
    _, x = planted()
    x[:, 0], x[:, 1], x[:, 2], x[:, 3] = 0, 7e5, torch.rand(1000) < 0.02, x[:, 4]
    run = fit(split(x), 100, latents=4)
    sigma = run.vae.likelihood.sigma
    assert sigma[0] >= 0.01
    assert sigma[1] >= 7e3
    assert sigma[2] > x[:, 2].std() / 2
    assert sigma[3] > 1e-4 * x[:, 3].std() / 2
    assert run.metrics.val_loss.between(-20, 20).all()


def test_sigma_chooses_white_noise_and_a_given_prior_of_s_stays_as_it_is():
    data = split(planted(100)[1])
    for model in ("lognormal-normal", "vae-normal"):
        assert ea.build(model, data).architecture.likelihood == "structured"
    assert ea.build("lognormal-normal", data, sigma=0.3).architecture.likelihood == "normal"
    with pytest.raises(ea.EavaeError, match="no σ to give"):
        ea.build("lognormal-normal", data, sigma=0.3, likelihood="structured")
    assert fit(data, 20).vae.scale_prior.scale < 0.9
    assert fit(data, 20, scale_prior=dist.LogNormal(0.0, 1.0)).vae.scale_prior.scale == 1


def test_a_users_decoder_is_not_silenced_before_it_has_learned():
    data = split(planted()[1])
    vae = fit(data, 300, latents=4, decoder=torch.nn.Linear(3, 12)).vae
    assert vae.posterior(data.test, refine=False).z_std.mean() < 0.6


def test_a_model_that_is_trained_with_holes_fills_them_with_true_error_bars():
    _, x = planted()
    data = split(with_holes(UNITS * x))
    fit(data, 200, latents=4, out="run")
    draws, holes = ea.load("run").vae.impute(data.test, count=200) / UNITS, data.test.isnan()
    low, high = draws.quantile(torch.tensor([0.05, 0.95]), dim=0)
    assert 0.85 < ((low < x[800:]) & (x[800:] < high))[holes].float().mean() < 0.95
    assert (draws.mean(0) - x[800:])[holes].square().mean().sqrt() < 0.6  # the noise alone is 0.38


@pytest.mark.filterwarnings("error:.*cannot be traced")
@pytest.mark.parametrize(
    "options",
    [{}, {"encoder": "mean-field"}, {"likelihood": "normal"}, {"likelihood": "negative-binomial"}],
    ids=str,
)
def test_holes_train_on_the_traced_step_and_are_not_taken_for_zeros(options):
    counts = torch.poisson(30 * (0.2 * planted(500)[0]).exp())
    data = split(with_holes(counts))
    vae = fit(data, 100, latents=4, **options).vae
    holes = data.test.isnan()
    filled = vae.reconstruct(data.test, refine=False)
    assert (filled[holes].mean() / counts[400:][holes].mean()).item() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("count", [0, 10])
def test_a_column_with_too_few_training_values_is_refused(count):
    x = planted(100)[1]
    x[count:70, 2] = torch.nan
    with pytest.raises(ea.EavaeError, match="needs 21 values .* have fewer: 2\\."):
        ea.build("lognormal-normal", split(x))


def test_the_error_bars_of_rarely_measured_columns_allow_for_overfitting():
    _, x = planted(2000)
    rare = torch.cat([x, x + 0.5 * torch.randn(2000, 12)], 1)
    truth = rare[1600:, 12:].clone()
    rare[:, 12:] = rare[:, 12:].where(torch.arange(2000)[:, None] // 14 == torch.arange(12), torch.nan)
    data = split(rare)
    run = fit(data, 300, latents=4)

    def coverage():
        low, high = run.vae.impute(data.test, refine=False)[..., 12:].quantile(torch.tensor([0.05, 0.95]), dim=0)
        return ((low < truth) & (truth < high)).float().mean()

    sigma = run.vae.likelihood.sigma.detach()
    assert 0.85 < coverage() < 0.95
    again = ea.fit(run.vae, data, steps=1, learning_rate=1e-9, detector=False)
    torch.testing.assert_close(again.vae.likelihood.sigma, sigma)
    run.vae.likelihood.margin.fill_(1)
    assert coverage() < 0.83


def test_a_wild_covariate_does_not_hide_its_effect():
    (_, x), age = planted(), 50 + 10 * torch.randn(1000)
    x[:, 0] += 0.3 * age
    age[3] = -9999
    covariates = dict(zip(("train", "val", "test"), age.tensor_split([700, 800])))
    vae = fit(ea.Data(*x.tensor_split([700, 800]), covariates=covariates), 200, latents=4).vae
    filled = vae.reconstruct(x[800:], mask=torch.arange(12) > 0, covariates=age[800:], refine=False)
    assert (filled - x[800:])[:, 0].square().mean().sqrt() < 1  # the effect alone is 3


def test_rows_with_many_holes_are_seldom_flagged():
    _, x = planted(3000)
    run = fit(split(x[:2000]), 200, latents=4, detector=True)
    holed = x[2000:].masked_fill(torch.rand(1000, 12) < 0.5, torch.nan)
    assert ea.score(run, holed)["flagged"].mean() < 0.12  # a longer training brings it to 0.05


def test_a_row_with_a_hole_and_impossible_counts_spoils_no_other():
    data = split(torch.poisson(30 * (0.2 * planted(200)[0]).exp()))
    run, x = fit(data, 2, likelihood="negative-binomial", latents=3, detector=True), data.test[:3].clone()
    x[0], x[1], x[:, 0] = -5, 1e30, torch.nan
    assert ea.score(run, x, 0.5)["outlier_score"].isna().tolist() == [True, True, False]


@pytest.mark.parametrize("likelihood", [None, "negative-binomial"])
def test_20_000_sparse_columns_train(likelihood):
    matrix = scipy.sparse.random_array((60, 20_000), density=0.02, format="csr", rng=0).ceil()
    data = ea.Data(matrix[:40], matrix[40:50], matrix[50:])
    assert np.isfinite(fit(data, 2, likelihood=likelihood, latents=3, hidden=(4,)).metrics.val_loss).all()


@pytest.mark.parametrize("rate", [0.01, 3.0, 1e7, 1e11])
@pytest.mark.parametrize("dispersion", [None, 2.0, 1e-8])
def test_counts_are_scored_accurately_at_any_size(rate, dispersion):
    expected, alpha = torch.tensor([rate]), dispersion and torch.tensor([dispersion])
    count = (expected + 2 * expected.sqrt()).ceil()
    with mpmath.workdps(50):
        k, mu = mpmath.mpf(count.item()), mpmath.mpf(expected.item())
        if dispersion is None:
            truth = mu**k * mpmath.exp(-mu) / mpmath.factorial(k)
        else:
            r = 1 / mpmath.mpf(alpha.item())
            truth = mpmath.binomial(k + r - 1, k) * (r / (r + mu)) ** r * (mu / (r + mu)) ** k
        truth = float(mpmath.log(truth))
    assert Counts(expected, torch.ones(()), alpha).log_prob(count).item() == pytest.approx(truth, abs=2e-3)


def test_negative_binomial_draws_are_scipys():
    counts = Counts(torch.tensor(6.0), torch.ones(()), torch.tensor(0.5))
    draws, reference = counts.sample((50_000,)), scipy.stats.nbinom(2, 2 / (2 + 6))
    assert counts.variance.item() == pytest.approx(reference.var())
    assert draws.long().bincount()[:10].numpy() / 50_000 == pytest.approx(reference.pmf(range(10)), abs=0.005)


def test_huge_counts_get_a_probability():
    data = split(torch.poisson(torch.full((200, 8), 1e7)))
    log_p = ea.log_likelihood(fit(data, 20, likelihood="poisson", latents=2).vae, data.test[:8], 3, 2)
    at_the_true_rate = scipy.stats.poisson(1e7).logpmf(data.test[:8]).sum(1).mean()
    assert at_the_true_rate - 40 < log_p.mean() < at_the_true_rate + 3


def test_a_negative_binomial_finds_each_dispersion_and_the_gain():
    gain, dispersion = (0.5 * torch.randn(2000, 1)).exp(), torch.tensor([0.05, 0.5]).repeat(20)
    counts = torch.poisson(10 * gain * dist.Gamma(1 / dispersion, 1 / dispersion).sample((2000,)))
    data = split(counts)
    run, poisson = (fit(data, 400, likelihood=name, latents=2) for name in ("negative-binomial", "poisson"))
    found = run.vae.likelihood.dispersion.detach().reshape(20, 2).median(0).values
    assert found.numpy() == pytest.approx([0.05, 0.5], rel=0.3)
    assert run.metrics.val_loss.min() < poisson.metrics.val_loss.min() - 10
    assert scipy.stats.spearmanr(run.vae.posterior(data.test, refine=False).s_mean, gain[1600:, 0]).statistic > 0.95
