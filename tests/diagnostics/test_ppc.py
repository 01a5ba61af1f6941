"""The verdicts and advice of the predictive checks."""

import math
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from helpers import gaussian_truth, linear_model, random_data

import pyro_eavae as ea
from pyro_eavae.diagnostics.advice import with_advice
from pyro_eavae.diagnostics.null_space import null_space, null_space_log_density
from pyro_eavae.diagnostics.ppc import predictive_check, residual_size, set_statistics, verdict
from pyro_eavae.infer.predictive import comparable_x, guide_draws, replicate
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations

QUICK = {"images": 8, "replicates": 10, "temperatures": 2}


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
        result = with_advice(predictive_check(vae, Observations(x), 100, from_posterior), vae, from_posterior)
        return [result[name].sel(statistic=statistic).item() for name in ("verdict", "advice")]

    plain, data = linear_model()
    scaled, noisy = linear_model("lognormal-normal")[0], linear_model()[0]
    noisy.likelihood.log_sigma.fill_(math.log(1.5))
    x = data.test[:200]
    assert advice(plain, x, True, "residual size") == ["fits", ""]
    assert advice(noisy, x, True, "residual size") == ["too high", "--learn-sigma"]
    assert advice(scaled, x, False, "spread of contrast") == ["too high", "--learn-prior s"]
    assert "EA-VAE" in advice(plain, scaled.sample(200, noise=True), False, "spread of contrast")[1]


def test_a_residual_that_only_lacks_the_null_space_is_explained():
    vae, data = linear_model()
    basis = torch.linalg.qr(torch.cat([vae.decoder.weight.detach(), torch.randn(9, 5)], 1))[0]
    x = (data.test[:400].flatten(1) @ basis @ basis.T).reshape(-1, 1, 3, 3)
    result = predictive_check(vae, Observations(x), 100, True)
    causes = [with_advice(result, vae, True, empty)["cause"].sel(statistic="residual size").item() for empty in (1, 0)]
    assert ["null space" in cause for cause in causes] == [True, False]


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


@pytest.mark.parametrize("from_posterior", [False, True])
@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_a_replicated_image_is_never_the_observed_one(tiny, likelihood, from_posterior):
    vae, x = ea.build("gamma-laplace", tiny, likelihood=likelihood), tiny.test[:5].sigmoid()
    program = VectorisedProgram(vae, Observations(x))
    replicates = replicate(program, 300, guide_draws(program, 300) if from_posterior else None)
    images = comparable_x(program, replicates)
    assert images.shape == (300, *x.shape)
    assert (images - x).abs().amax((2, 3, 4)).min() > 1e-3
    noise = (images - vae.decode(replicates.latents["z"], replicates.latents["s"])).std()
    assert noise == pytest.approx(0.46 if likelihood == "normal" else 0, abs=0.01)


def test_statistics_of_white_noise_and_of_a_scale_mixture():
    x = 2 * torch.randn(500, 1, 20, 20)
    mean, spread, _, kurtosis, correlation = map(float, set_statistics(x[None]).values())
    residual = float(residual_size(x[None] / 4))
    assert [mean, spread, kurtosis, correlation, residual] == pytest.approx([2, 0.07, 3, 0, 0.5], abs=0.03)
    assert set_statistics(x * torch.rand(1, 500, 1, 1, 1))["correlation of squared filter responses"] > 0.15


def test_the_true_model_passes_its_checks_and_a_wrong_one_does_not():
    vae, data = linear_model()
    for from_posterior in (False, True):
        tails = predictive_check(vae, Observations(data.test[:200]), 200, from_posterior)["tail"]
        assert ((tails > 0.01) & (tails < 0.99)).all()
    assert (
        predictive_check(vae, Observations(2 * data.test[:200]), 200, False)["tail"].sel(statistic="mean contrast") == 0
    )


@pytest.mark.usefixtures("no_figures")
def test_only_the_scale_gives_the_spread_of_contrast_and_neither_goes_below_sigma(trained, twin, tmp_path):
    report = ea.ppc([trained, twin], "out", images=100, replicates=30, temperatures=2)
    scaled, plain = report["prior"].results.values()
    assert plain["replicated_spread"] < 0.3 * plain["observed_spread"]
    assert scaled["replicated_spread"] > 0.7 * scaled["observed_spread"]
    assert all(result["observed_floor"] < 0.2 < 0.42 < result["replicated_floor"] for result in (scaled, plain))
    assert report["ranking"].results["all runs"]["run"].values.tolist() == ["gamma-laplace", "vae-laplace"]
    saved = xr.load_datatree(tmp_path / "out" / "vae-laplace.nc")
    assert saved["posterior"]["z"].shape == (2, 100, 16, 162)
    rows = saved["observed_data"]["image"].values.tolist()
    assert np.array_equal(saved["observed_data"]["x"], twin.load_data().test[rows])
    assert set(rows) < set(plain["image"].values)
    assert "az.loo" in saved["conditional_log_likelihood"].attrs["note"]


def test_the_null_space_is_measured(photos):
    for data in (photos, ea.Data(photos.train, photos.val, photos.test)):
        assert len(basis := null_space(data)) == 144 - 113
        assert (data.test.flatten(1) @ basis.T).abs().max() < 1e-3
    assert len(null_space(random_data(count=400))) == len(null_space(random_data(count=20))) == 0


def test_sparse_columns_and_small_ones_count_towards_the_rank():
    x = torch.randn(5000, 40) * (torch.rand(5000, 40) < torch.linspace(0.002, 0.5, 40) ** 2 + 0.002)
    x[:, -10:] = torch.randn(5000, 10) * torch.logspace(-6, 6, 10)
    assert len(null_space(ea.Data(x[:4000], x[4000:4500], x[4500:]))) == 0
    x[:, -1] = 1000 * x[:, -2]
    (direction,) = null_space(ea.Data(x[:4000], x[4000:4500], x[4500:]))
    assert direction[-1] / direction[-2] == pytest.approx(-0.001, rel=1e-3)


def test_related_observations_give_no_false_misses():
    """The true model, on ten patients whose pictures share most of their latents."""
    vae, _ = linear_model()
    patients = torch.arange(200) // 20

    def share_missed(groups, gain=1):
        verdicts = []
        for _ in range(12):
            z = 0.9 * torch.randn(10, 3)[patients] + math.sqrt(1 - 0.9**2) * torch.randn(200, 3)
            x = gain * (vae.decode(z) + 0.5 * torch.randn(200, 1, 3, 3))
            verdicts.append(predictive_check(vae, Observations(x), 100, False, groups=groups)["verdict"])
        return xr.concat(verdicts, "trial").isin(["too high", "too low"]).mean("trial")

    assert share_missed(patients).mean() <= 0.08 < 0.15 < share_missed(None).mean()
    assert share_missed(patients, gain=2).sel(statistic="mean contrast") == 1


def test_missing_values_and_unlike_units_make_no_miss():
    weight, units = torch.randn(2, 6), torch.logspace(-2, 3, 6)

    class Exact(ea.EAVAE):
        def x_given(self, z, s):
            return dist.Normal(units * (50 + z @ weight), 0.5 * units).to_event(1)

    x = units * (50 + torch.randn(1500, 2) @ weight + 0.5 * torch.randn(1500, 6))
    vae = ea.build("vae-normal", ea.Data(*x.split(500)), latents=2, model_class=Exact)
    holed = x.where(torch.rand(x.shape) > 0.3, torch.nan)

    def verdicts(values):
        return set(
            predictive_check(vae, vae.queries.observations(values), 200, False, usual=holed[:1000])["verdict"].values
        )

    assert verdicts(holed[-300:]) <= {"fits", "close"}
    holed[-300:, 0] += 3 * x[:, 0].std() * torch.randn(300)  # a fault in the smallest column
    assert "too low" in verdicts(holed[-300:])


def test_what_is_left_is_the_density_in_the_data_subspace():
    for sigma in (0.5, 0.01):
        vae, _ = linear_model(sigma=sigma)
        lengths = vae.decoder.weight.detach().norm(dim=0)
        z, basis = torch.randn(5, 3), torch.linalg.svd(vae.decoder.weight.detach()).U.T[3:]
        exact = torch.distributions.Normal(0, (lengths**2 + sigma**2).sqrt()).log_prob(z * lengths).sum(1)
        whole = gaussian_truth(vae, vae.decode(z))[2]
        nats, error = null_space_log_density(vae, Observations(vae.decode(z)), basis)
        assert (whole - nats).numpy() == pytest.approx(exact.numpy(), abs=1e-3)
        assert error == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("shape", [(5,), (1, 4, 4)])
def test_the_gain_of_a_structured_likelihood_follows_its_curvature(shape):
    x = torch.rand(300, *shape)
    x.flatten(1)[:, 0] = 0.5
    data = ea.Data(*x.split(100))
    vae = ea.build("vae-normal", data, latents=2, network="dense", likelihood="structured")
    (direction,) = basis = null_space(data)
    blank = vae.queries.blank_distribution()
    step = 0.02 * blank.stddev.flatten()[0].detach() / (1 if len(shape) == 1 else 10)
    fall = blank.log_prob(blank.mean) - blank.log_prob(blank.mean + step * direction.reshape(shape))
    gain, _ = null_space_log_density(vae, data.observations("test", slice(4)), basis)
    assert gain == pytest.approx(math.log(2 * fall.item() / step**2 / (2 * math.pi)) / 2, abs=0.1)


def test_the_noise_is_read_from_the_program():
    class OwnNoise(ea.EAVAE):
        def x_given(self, z, s):
            return dist.Normal(super().x_given(z, s).mean, 1.5).to_event(3)

    (own, data), (plain, _) = linear_model(model_class=OwnNoise), linear_model(sigma=1.5)
    batch = data.observations("test", slice(100))
    gains = [null_space_log_density(vae, batch, torch.eye(9)[:4]) for vae in (own, plain)]
    assert gains[0] == pytest.approx(gains[1], abs=1e-4)
    result = with_advice(predictive_check(own, batch, 100, True), own, True)
    assert result["noise_level"] == pytest.approx(1.5)
    assert result["advice"].sel(statistic="residual size") == "a likelihood with less noise"  # and not --learn-sigma


def test_statistics_of_poisson_counts_and_of_a_shared_gain():
    plain, gained = (torch.poisson(2 * gain.expand(1, 4000, 10)) for gain in (torch.ones(()), 2 * torch.rand(4000, 1)))
    found = set_statistics(torch.cat([plain, gained]), is_count=True)
    assert found["Fano factor"] == pytest.approx([1, 1 + 2 / 3], abs=0.06)
    assert found["share of zeros"][0] == pytest.approx(math.exp(-2), abs=0.01)
    assert found["spread of the mean value"][0] == pytest.approx(0.2**0.5, abs=0.02)
    assert found["correlation of squared deviations"][0] < 0.03 < found["correlation of squared deviations"][1]


@pytest.mark.parametrize("likelihood", ["normal", "poisson"])
def test_vectors_and_covariates_go_through_ppc_and_audit(likelihood):
    classes = {name: torch.arange(60) % 3 for name in ("train", "val", "test")}
    data = ea.Data(*(torch.poisson(3.0 + 4 * c[:, None].expand(-1, 7)) for c in classes.values()), covariates=classes)
    run = ea.fit(ea.build("lognormal-normal", data, likelihood=likelihood, latents=3), data, steps=5, detector=False)
    report = ea.ppc(run, "ppc", **QUICK)
    assert ("Fano factor" in report["prior"].results[run.name]["statistic"]) == (likelihood == "poisson")
    saved = xr.load_datatree("ppc/lognormal-normal.nc")
    rows = saved["observed_data"]["observation"].values.tolist()
    assert np.array_equal(saved["observed_data"]["x"], data.test[rows])
    assert np.array_equal(saved["constant_data"]["covariates"], classes["test"][rows])
    result = ea.audit(run, images=5, draws=4, chains=2, nuts_images=1)["coverage"].results[run.name]
    assert result["z_coverage_90"].notnull().all()
    assert ("faded" in result["group"]) == (likelihood == "normal")
    with pytest.raises(ValueError, match="overwrite"):
        ea.ppc(run, "ppc", seed=1, **QUICK)


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("check", "options"), [(ea.ppc, QUICK), (ea.audit, {"images": 5, "draws": 4, "nuts_images": 0})]
)
def test_a_netcdf_file_that_cannot_be_written_does_not_cost_the_page(check, options, monkeypatch):
    run, replace = ea.fit(*linear_model(), steps=1, warm_start=False, tuned=False, detector=False), Path.replace

    def held_open(scratch, path):
        if path.suffix == ".nc":
            raise PermissionError
        return replace(scratch, path)

    monkeypatch.setattr(Path, "replace", held_open)
    with pytest.raises(ea.EavaeError, match=r"\.nc"):
        check(run, "out", **options)
    assert Path("out/report.html").is_file()
