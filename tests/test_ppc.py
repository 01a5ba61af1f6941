"""The verdicts and advice of the predictive checks, and the ranking."""

import math
from dataclasses import replace

import pytest
import scipy.stats
import torch
import xarray as xr
from helpers import gaussian_truth, linear_model, random_data

import pyro_eavae as ea
from pyro_eavae.checks.advice import with_advice
from pyro_eavae.checks.empty_dimensions import count_empty, unearned
from pyro_eavae.checks.predictive import predictive_check, verdict
from pyro_eavae.checks.ranking import rank
from pyro_eavae.runs.variants import find_variants

QUICK = {"images": 8, "replicates": 10, "temperatures": 2}


def short_run(data, seed=0, **options):
    vae = ea.build("gamma-laplace", data, seed=seed, **options)
    return ea.fit(vae, data, steps=2, seed=seed, warm_start=False, tuned=False)


@pytest.mark.parametrize(
    ("observed", "count", "expected"),
    [(0, 200, "fits"), (-4, 200, "too high"), (4, 200, "too low"), (2.5, 5, "cannot tell"), (40, 5, "too low")],
)
def test_verdicts(observed, count, expected):
    replicated = torch.linspace(-2, 2, count)
    assert verdict(torch.full((count,), float(observed)), replicated) == expected


def test_a_sure_but_tiny_difference_is_close():
    observed, scatter = torch.ones(200), torch.linspace(-0.001, 0.001, 200)
    assert [verdict(observed, 1 + shift + scatter, 0.02) for shift in (0.01, 0.03)] == ["close", "too high"]


def test_a_constant_fits_and_nan_cannot_be_told():
    assert verdict(torch.ones(200), torch.ones(200)) == "fits"
    assert verdict(torch.full((200,), torch.nan), torch.ones(200)) == "cannot tell"


def test_each_planted_fault_gets_the_advice_that_mends_it():
    def advice(vae, x, from_posterior, statistic):
        result = with_advice(predictive_check(vae, x, 100, from_posterior), vae, from_posterior)
        return [result[name].sel(statistic=statistic).item() for name in ("verdict", "advice")]

    plain, data = linear_model()
    scaled, noisy = linear_model("lognormal-normal")[0], linear_model()[0]
    noisy.likelihood.log_sigma.fill_(math.log(1.5))
    x = data.test[:200]
    assert advice(plain, x, True, "residual size") == ["fits", ""]
    assert advice(noisy, x, True, "residual size") == ["too high", "--learn-sigma"]
    assert advice(scaled, x, False, "spread of contrast") == ["too high", "--learn-prior s"]
    assert "EA-VAE" in advice(plain, scaled.sample(200, noise=True), False, "spread of contrast")[1]


def test_a_residual_that_only_lacks_the_empty_dimensions_is_explained():
    vae, data = linear_model()
    basis = torch.linalg.qr(torch.cat([vae.decoder.weight.detach(), torch.randn(9, 5)], 1))[0]
    x = (data.test[:400].flatten(1) @ basis @ basis.T).reshape(-1, 1, 3, 3)
    result = predictive_check(vae, x, 100, True)
    causes = [with_advice(result, vae, True, empty)["cause"].sel(statistic="residual size").item() for empty in (1, 0)]
    assert ["leave empty" in cause for cause in causes] == [True, False]


def test_own_statistics(trained):
    def corner(x):
        return x.mul_(2)[:, 0, 0, 0].numpy()  # one for each image, and spoiling its argument

    own = {"corner": corner, "blank share": lambda x: (x.std((1, 2, 3)) < 0.2).float().mean()}
    report = ea.ppc(trained, statistics=own, **QUICK | {"images": 16})
    (result,) = report["prior"].results.values()
    x = trained.load_data().test[torch.linspace(0, 999, 16).round().long()]
    assert result["observed"].sel(statistic="corner") == pytest.approx(2 * x[:, 0, 0, 0].mean().item(), abs=1e-6)
    assert result["verdict"].sel(statistic="blank share") == "too low"
    assert "Try next: --learn-sigma" in str(report)
    for wrong, words in (([torch.abs], "one number"), ({"mean contrast": corner}, "named"), ("mean", "functions")):
        with pytest.raises(ValueError, match=words):
            ea.ppc(trained, statistics=wrong, **QUICK)


def seeds_of(count, mean=0.0, seed_sd=0.3):
    return mean + seed_sd * torch.randn(count, 1) + 0.5 * torch.randn(count, 100)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_equal_models_are_seldom_ordered_and_unequal_ones_are(count):
    def share_ordered(gap):
        pairs = ({"a": seeds_of(count), "b": seeds_of(count, -gap)} for _ in range(100))
        return sum("worse" in rank(pair, pixels=36)["verdict"] for pair in pairs) / 100

    assert share_ordered(0) <= 0.1
    assert share_ordered(6) >= 0.95


def test_the_margin_is_welchs():
    a, b = torch.tensor([0.0, 1, 3]), torch.tensor([-2.0, -2.5])
    result = rank({"a": a[:, None].expand(-1, 10), "b": b[:, None].expand(-1, 10)}).sel(run="b")
    low, high = scipy.stats.ttest_ind(b, a, equal_var=False).confidence_interval()
    assert (result["gap"] - result["margin"], result["gap"] + result["margin"]) == pytest.approx((low, high), rel=1e-4)


@pytest.mark.usefixtures("short_loops")
def test_seeds_are_one_model_and_labels_say_what_differs(tiny):
    first, second, other = short_run(tiny), short_run(tiny, seed=1), short_run(tiny, learn_prior="s")
    report = ea.ppc([first, other, second], "out", **QUICK)
    result = report["ranking"].results["all runs"].sel(run=["gamma-laplace", "gamma-laplace (learn_prior=s)"])
    assert result["seeds"].values.tolist() == [2, 1]
    assert result["verdict"].values.tolist() == ["cannot tell"] * 2
    assert "Cannot tell" in report.summary[0]
    assert "az.loo" in report.html()
    assert "az.loo" in xr.load_dataset("out/gamma-laplace-seed-1.nc", group="log_likelihood").attrs["note"]
    twice = find_variants([first, replace(first)])  # the same seed again is no second seed
    assert [(variant.label, len(variant.runs)) for variant in twice] == [
        ("gamma-laplace (1)", 1),
        ("gamma-laplace (2)", 1),
    ]


def test_empty_dimensions_are_counted(photos):
    assert count_empty(photos) == 144 - 113
    assert count_empty(ea.Data(photos.train, photos.val, photos.test)) == 144 - 113
    assert count_empty(random_data(count=400)) == count_empty(random_data(count=20)) == 0


def test_what_is_left_is_the_density_in_the_filled_dimensions():
    for sigma in (0.5, 0.01):
        vae, _ = linear_model(sigma=sigma)
        lengths = vae.decoder.weight.detach().norm(dim=0)
        z = torch.randn(5, 3)
        exact = torch.distributions.Normal(0, (lengths**2 + sigma**2).sqrt()).log_prob(z * lengths).sum(1)
        whole = gaussian_truth(vae, vae.decode(z))[2]
        nats, doubt = unearned(vae, 9 - 3)
        assert (whole - nats).numpy() == pytest.approx(exact.numpy(), abs=1e-3)
        assert doubt == pytest.approx(0, abs=1e-4)


def test_the_ranking_leaves_out_what_a_small_sigma_gains_for_nothing(tiny):
    report = ea.ppc([short_run(tiny, sigma=0.2), short_run(tiny, sigma=0.4)], **QUICK)
    result = report["ranking"].results["all runs"].sel(run=["gamma-laplace (sigma=0.2)", "gamma-laplace (sigma=0.4)"])
    free = (result["log_likelihood"] - result["earned"]).values
    assert free[0] - free[1] == pytest.approx((36 - 28) * math.log(2), abs=1e-3)
    assert abs(result["gap"]).max() == pytest.approx(abs(result["earned"].diff("run")).item())
    assert "only 28 of their 36" in str(report)
