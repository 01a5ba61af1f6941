import numpy as np
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
import xarray as xr
from helpers import gaussian_truth, linear_model, scale_mixture_truth

import pyro_eavae as ea
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.checks.audit import AuditSettings, audit_guide
from pyro_eavae.checks.calibration import agreement, rank_histogram, uniformity
from pyro_eavae.checks.evidence import guide_weights, pareto_k
from pyro_eavae.checks.hmc import sample_hmc
from pyro_eavae.checks.nuts import sample_nuts
from pyro_eavae.checks.predictive import predictive_check
from pyro_eavae.checks.ranking import rank
from pyro_eavae.checks.statistics import residual_size, set_statistics
from pyro_eavae.checks.verdict import in_words, overall
from pyro_eavae.checks.whitened import Whitened
from pyro_eavae.models.draws import guide_draws, look_alikes, replicate
from pyro_eavae.models.program import Program
from pyro_eavae.models.target import Target

# The shift of the mean, in true sds, and the factor on the sd.
GUIDES = {"right": (0, 1), "too narrow": (0, 0.6), "too wide": (0, 1.6), "biased": (1, 1)}


def distort(vae, shift, factor):
    exact = vae.encoder._shrink

    def shrink(*arguments):
        mean, sd = exact(*arguments)
        return mean + shift * sd, factor * sd

    vae.encoder._shrink = shrink


@pytest.mark.parametrize("guide", GUIDES)
def test_agreement_matches_the_normal_distribution(guide):
    shift, factor = GUIDES[guide]
    found = agreement(shift + factor * torch.randn(40_000, 2), torch.randn(40_000, 2))
    mass = [
        np.diff(scipy.stats.norm.cdf(scipy.stats.norm.interval(level, shift, factor))).item() for level in (0.5, 0.9)
    ]
    assert torch.stack(found).mean(1) == pytest.approx([factor, shift, *mass], abs=0.02)


@pytest.mark.parametrize("guide", GUIDES)
def test_rank_histograms_have_their_telltale_shapes(guide):
    shift, factor = GUIDES[guide]
    histogram = rank_histogram(shift + factor * torch.randn(99, 2000), torch.randn(2000))
    ends = tuple("high" if end > 1.3 else "low" if end < 0.7 else "even" for end in histogram[[0, -1]])
    shapes = {
        "right": ("even", "even"),
        "too narrow": ("high", "high"),
        "too wide": ("low", "low"),
        "biased": ("high", "low"),
    }
    assert ends == shapes[guide]
    assert (uniformity(histogram, 2000) > 0.01) == (guide == "right")


@pytest.mark.parametrize("guide", GUIDES)
def test_the_audit_tells_guides_apart(guide):
    vae, data = linear_model()
    shift, factor = GUIDES[guide]
    distort(vae, shift, factor)
    result = audit_guide(Probe(vae, data), AuditSettings(images=15, draws=120, chains=8, nuts_images=0))
    assert set(result["verdict"].values) == {"pass" if guide == "right" else f"z {guide}"}
    assert overall(result) == ("pass" if guide == "right" else "fail")
    kl = 3 * ((factor**2 + shift**2 - 1) / 2 - np.log(factor))
    assert result["elbo_gap"].mean() == pytest.approx(kl, abs=0.12)
    assert (result["z_rank_p"] > 0.01) == (guide == "right")
    if guide in ("too narrow", "too wide"):
        assert (result["pareto_k"].mean() > 0.4) == (guide == "too narrow")


# The shift of log s, in its sds, and the factor on that sd.
SCALE_GUIDES = {"too narrow": (0, 0.7), "too wide": (0, 1.35), "biased": (1, 1)}


@pytest.mark.parametrize("fault", [None, *SCALE_GUIDES])
def test_a_wrong_guide_of_the_scale_fails(fault):
    """With a decoder that draws nothing, the true posterior is the prior."""
    shift, factor = SCALE_GUIDES.get(fault, (0, 1))
    vae, data = linear_model("lognormal-normal", scale_prior=dist.LogNormal(0.0, 0.1))
    vae.decoder.weight.data.mul_(1e-3)
    vae.encoder.s_head.forward = lambda response, _: (
        torch.full((len(response), 1), 0.1 * shift),
        torch.full((len(response), 1), 0.1 * factor),
    )
    result = audit_guide(Probe(vae, data), AuditSettings(images=15, draws=120, chains=8, nuts_images=0))
    assert set(result["verdict"].values) - {"unknown"} == {f"s {fault}" if fault else "pass"}


def test_refining_mends_a_guide_that_fails_and_nuts_must_agree(monkeypatch):
    vae, data = linear_model(orthogonal=False)
    distort(vae, 1, 0.6)
    settings = AuditSettings(refine=True, images=10, draws=150, chains=8, nuts_images=1)
    assert overall(audit_guide(Probe(vae, data), settings)) == "pass"
    monkeypatch.setattr("pyro_eavae.checks.audit.sample_nuts", lambda _, ours, __: {"z": ours["z"] + 1})
    result = audit_guide(Probe(vae, data), settings)
    assert overall(result) == "unknown"
    assert "NUTS disagree" in in_words(result, (1, 1))[0]


@pytest.mark.filterwarnings("ignore:.*no closed form", "ignore:.*collapsed")
@pytest.mark.usefixtures("short_loops")
def test_a_prior_that_overflows_is_audited_all_the_same(tiny):
    run = ea.fit(ea.build("gamma-laplace", tiny, scale_prior=dist.InverseGamma(1e-3, 1e-3)), tiny, steps=5)
    report = ea.audit(run, "out", images=5, draws=4, nuts_images=0)
    assert report.facts["verdict"] == "unknown"
    assert "too large for floating point" in report["calibration"].notes[-1]
    with pytest.raises(ea.EavaeError, match="chains × draws × latents is limited"):
        ea.audit(ea.fit(ea.build("vae-normal", tiny, latents=60), tiny, steps=1), draws=20_000, chains=64)


def test_chains_that_did_not_converge_never_pass():
    vae, data = linear_model()
    result = audit_guide(Probe(vae, data), AuditSettings(images=5, draws=10, nuts_images=0))
    assert overall(result) == "unknown"
    assert "unknown" in in_words(result, (1, 1))[0]
    assert "tempered" in in_words(result, (4, 1))[-1]
    assert "tempered" not in " ".join(in_words(result, (1, 1)))


def z_and_log_s(draws):
    return torch.cat([draws["z"], draws["s"].log()[..., None]], -1)


def test_hmc_nuts_and_log_p_agree_with_an_exact_scale_mixture():
    vae, data = linear_model("gamma-normal", orthogonal=False)
    x = data.test[:4] * torch.tensor([0.05, 0.5, 1, 3]).reshape(-1, 1, 1, 1)
    mean, sd, evidence = scale_mixture_truth(vae, x)
    chains = sample_hmc(Whitened.fitted(Target(vae, x)), chains=64, draws=150)
    draws = {site: values.flatten(0, 1) for site, values in chains.latents.items()}
    many = z_and_log_s(draws)
    assert ((many.mean(0) - mean) / sd).abs().max() < 0.1
    assert (many.std(0) / sd - 1).abs().max() < 0.1
    nuts = z_and_log_s(
        sample_nuts(Program(vae, x[2:3]), {site: 1.2 * values[:, 2:3] for site, values in draws.items()}, 300)
    )
    assert ((nuts.mean(0) - many.mean(0)[2]) / sd[2]).abs().max() < 0.35
    assert (nuts.std(0) / many.std(0)[2] - 1).abs().max() < 0.3
    assert ea.log_likelihood(vae, x, 40, 128).double() == pytest.approx(evidence, abs=0.25)


def test_log_p_matches_the_closed_form_even_from_a_poor_guide():
    vae, data = linear_model(orthogonal=False)
    distort(vae, 1, 0.6)
    x = data.test[:10]
    exact = gaussian_truth(vae, x)[2]
    assert (guide_weights(Program(vae, x), 8).logsumexp(0) - np.log(8) - exact).mean() < -0.5
    assert ea.log_likelihood(vae, x, 40, 32).double() == pytest.approx(exact, abs=0.25)


@pytest.mark.parametrize("k", [0.2, 0.9])
def test_pareto_k_finds_a_planted_tail(k):
    assert pareto_k(-k * torch.rand(4000, 20).log()).mean() == pytest.approx(k, abs=0.08)


@pytest.mark.parametrize("from_posterior", [False, True])
@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_a_replicated_image_is_never_the_observed_one(tiny, likelihood, from_posterior):
    vae, x = ea.build("gamma-laplace", tiny, likelihood=likelihood), tiny.test[:5].sigmoid()
    program = Program(vae, x)
    replicates = replicate(program, 300, guide_draws(program, 300) if from_posterior else None)
    images = look_alikes(program, replicates)
    assert images.shape == (300, *x.shape)
    assert (images - x).abs().amax((2, 3, 4)).min() > 1e-3
    noise = (images - vae.decode(replicates.latents["z"], replicates.latents["s"])).std()
    assert noise == pytest.approx(0.46 if likelihood == "normal" else 0, abs=0.01)


def test_statistics_of_white_noise_and_of_a_scale_mixture():
    x = 2 * torch.randn(500, 1, 20, 20)
    mean, spread, _, kurtosis, correlation = set_statistics(x).values()
    residual = residual_size(x / 4)
    assert [mean, spread, kurtosis, correlation, residual] == pytest.approx([2, 0.07, 3, 0, 0.5], abs=0.03)
    assert set_statistics(x * torch.rand(500, 1, 1, 1))["correlation of squared filter responses"] > 0.15


def test_the_true_model_passes_its_checks_and_a_wrong_one_does_not():
    vae, data = linear_model()
    for from_posterior in (False, True):
        tails = predictive_check(vae, data.test[:200], 200, from_posterior)["tail"]
        assert ((tails > 0.01) & (tails < 0.99)).all()
    assert predictive_check(vae, 2 * data.test[:200], 200, False)["tail"].sel(statistic="mean contrast") == 0


@pytest.mark.usefixtures("no_figures", "short_loops")
def test_only_the_scale_gives_the_spread_of_contrast_and_neither_goes_below_sigma(trained, twin, tmp_path):
    report = ea.ppc([trained, twin], "out", images=100, replicates=30, temperatures=2)
    scaled, plain = report["prior"].results.values()
    assert plain["replicated_spread"] < 0.3 * plain["observed_spread"]
    assert scaled["replicated_spread"] > 0.7 * scaled["observed_spread"]
    assert all(result["observed_floor"] < 0.2 < 0.42 < result["replicated_floor"] for result in (scaled, plain))
    assert report["ranking"].results["all runs"]["run"].values.tolist() == ["gamma-laplace", "vae-laplace"]
    assert xr.load_dataset(tmp_path / "out" / "vae-laplace.nc", group="posterior")["z"].shape == (2, 100, 16, 162)


@pytest.mark.usefixtures("short_loops")
def test_unlike_runs_are_not_ranked(trained, own_run):
    data = own_run.load_data()
    pseudo = ea.fit(ea.build("vae-normal", data, likelihood="bernoulli", hidden=(4,)), data, steps=2)
    report = ea.ppc([trained, own_run, pseudo], images=4, replicates=4, temperatures=2)
    assert ["rank" in result for result in report["ranking"].results.values()] == [False] * 3
    assert "not ranked" in str(report)
    assert "pseudo-likelihood" in str(report)
    assert "residual size" not in report["posterior"].results["vae-normal"]["statistic"]


def test_gaps_have_paired_errors():
    values = 10 * torch.randn(100)
    result = rank({"worse": values - 1, "better": values})
    assert result["run"].values.tolist() == ["better", "worse"]
    assert result["error"].values == pytest.approx([values.std().item() / 10] * 2)
    assert [*result["gap"].values, *result["gap_error"].values] == pytest.approx([0, -1, 0, 0], abs=1e-5)
