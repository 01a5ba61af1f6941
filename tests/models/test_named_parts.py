"""The parts that have names: likelihoods, learned priors and several scales."""

import math
from pathlib import Path

import numpy as np
import own_code
import pyro.distributions as dist
import pytest
import scipy.stats
import torch

import pyro_eavae as ea
from pyro_eavae.models.likelihoods import AddedNoise
from pyro_eavae.models.parts import LIKELIHOODS

PATCHES = ["--size", 5, "--patch-count", 500, "--steps", 4, "--batch-size", 32, "--no-tuned"]


class LogisticNoise(AddedNoise):
    """The contributor page's example."""

    label = "Logistic"

    def forward(self, signal):
        return dist.Logistic(self.mean(signal), self.sigma * math.sqrt(3) / math.pi)


@pytest.mark.filterwarnings("ignore:.*has collapsed")
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("laplace", scipy.stats.laplace),
        ("student-t", lambda loc, scale: scipy.stats.t(4, loc, scale)),
        ("logistic", scipy.stats.logistic),
        ("poisson", None),
    ],
)
def test_a_named_likelihood_trains_loads_and_is_scipys(cli, monkeypatch, name, reference):
    monkeypatch.setitem(LIKELIHOODS, "logistic", LogisticNoise)
    counts = np.random.default_rng(0).poisson(20, (100, 6, 6)).astype("u1")
    np.save("counts.npy", counts)
    data = ["--data", "counts.npy", "--size", 6, "--hidden", 4, "--steps", 4, "--no-tuned"]
    cli("svi", "--model", "lognormal-normal", "--likelihood", name, *data, "--out", "run")
    vae, x = ea.load("run").vae, torch.tensor(counts[:5, None]) / 255
    with torch.no_grad():
        images = vae.x_given(torch.randn(5, vae.architecture.units), torch.ones(5))
    if reference:  # σ is the noise's sd
        expected = reference(images.mean, vae.likelihood.sigma.item() / reference(0, 1).std()).logpdf(x)
    else:
        expected = scipy.stats.poisson(255 * images.mean).logpmf(counts[:5, None])
    assert images.log_prob(x).numpy() == pytest.approx(expected.sum((1, 2, 3)), rel=1e-4)


def drawn_with(scale_prior, count=4000):
    torch.manual_seed(0)
    filters = torch.linalg.qr(torch.randn(25, 25))[0]
    z = dist.Laplace(0.0, 0.5**0.5).sample((count, 25))
    x = (scale_prior.sample((count, 1)) * z @ filters + 0.1 * torch.randn(count, 25)).reshape(-1, 1, 5, 5)
    return ea.Data(x[:-600], x[-600:-100], x[-100:], like="patches")


@pytest.mark.parametrize(
    ("model", "truth", "parameter"),
    [
        ("gamma-laplace", dist.Gamma(5.0, 5.0), "concentration"),
        ("lognormal-laplace", dist.LogNormal(0.0, 0.5), "scale"),
    ],
)
def test_a_known_prior_is_recovered_and_kept(model, truth, parameter):
    data = drawn_with(truth)
    vae = ea.build(model, data, learn_prior="s", latents=26, sigma=0.1)
    first, true = (float(getattr(prior, parameter).detach()) for prior in (vae.scale_prior, truth))
    assert first != pytest.approx(true, rel=0.5)
    ea.fit(vae, data, steps=600, batch_size=64, check_every=200, out="run")
    assert getattr(ea.load("run").vae.scale_prior, parameter).item() == pytest.approx(true, rel=0.2)


def test_a_learned_prior_keeps_to_its_constraints():
    data, shape = own_code.images(), torch.nn.Parameter(torch.tensor(0.05))
    vae = own_code.build(data, "gamma-normal", scale_prior=dist.Gamma(2.0, shape), encoder="mean-field")
    ea.fit(vae, data, steps=10, learning_rate=0.05, tuned=False)
    assert shape != 0.05
    assert vae.scale_prior.rate > 0
    assert vae.scale_prior.concentration == 2


def test_several_learned_scales_go_through_every_command(cli):
    model = ["--model", "gamma-laplace", "--scales", 3, "--latents", 8, "--learn-prior", "s"]
    output = cli("svi", *model, *PATCHES, "--beta-z", "0.5:2", "--out", "run")
    first = ea.load("run")
    shape = first.vae.scale_prior.concentration.item()
    assert shape != 2
    assert f"prior of s has concentration {shape:.4g}" in output
    assert "learned prior of s" in Path("run/report.html").read_text(encoding="utf-8")
    assert first.vae.posterior(first.load_data().test[:5]).s_mean.shape == (5, 3)
    cli("sample", "run", "--out", "samples.png")
    cli("analyze", "run", "--only", "7,10,12")
    cli("ppc", "run", "--images", 4, "--replicates", 4, "--temperatures", 1)
    cli("audit", "run", "--images", 5, "--draws", 4, "--nuts-images", 0)


@pytest.mark.filterwarnings("ignore:.*has collapsed")
def test_going_on_keeps_the_weights_the_whitening_and_the_final_betas(cli):
    cli("svi", "--model", "gamma-laplace", *PATCHES, "--beta-z", "0.5:2", "--out", "first")
    np.save("new.npy", np.random.default_rng(0).integers(0, 255, (6, 50, 50), "u1"))
    new = ["--data", "new.npy", "--patch-count", 300, "--steps", 2, "--no-tuned", "--learning-rate", 1e-9]
    cli("svi", "--init", "first", *new, "--out", "second")
    first, second = ea.load("first"), ea.load("second")
    assert second.preparation.whitening.equal(first.preparation.whitening)
    assert second.vae.decoder.weight.allclose(first.vae.decoder.weight, atol=1e-6)
    assert second.settings.plan.betas(1) == (2, 1)
    assert "--init keeps the model" in cli("svi", "--init", "first", "--latents", 9, status=2)

    data = ea.load_data("new.npy", patches=True, size=5, patch_count=300)
    with pytest.warns(ea.EavaeWarning, match="whitening of its own"):
        third = ea.fit(first.vae, data, steps=2, tuned=False)
    assert third.load_data().train.equal(second.load_data().train)
