"""Vectors, counts and covariates."""

import io
import zipfile
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.io.wavfile
import scipy.stats
import torch
from pyro import poutine
from torch import nn

import pyro_eavae as ea

SPLITS = ("train", "val", "test")


def split(x, covariates=None):
    cuts = [len(x) * 8 // 10, len(x) * 9 // 10]
    known = {} if covariates is None else {"covariates": dict(zip(SPLITS, covariates.tensor_split(cuts)))}
    return ea.Data(*x.tensor_split(cuts), **known)


def fit(model, data, steps, out=None, **options):
    return ea.fit(ea.build(model, data, **options), data, steps=steps, out=out, detector=False)


def with_classes(count=2000):
    classes, scales = torch.randint(6, (count,)), dist.LogNormal(0.0, 0.5).sample((count, 1))
    signal = torch.randn(count, 2) @ torch.randn(2, 12) / 2 + torch.randn(6, 12)[classes]
    return scales * signal + 0.2 * torch.randn(count, 12), classes


def neurons(count=4000):
    """40 tuned neurons, 8 stimuli, and a gain on each trial's rates."""
    stimuli, gain = torch.randint(8, (count,)), dist.LogNormal(0.0, 0.5).sample((count,))
    tuning = torch.cos(2 * torch.pi * (torch.arange(8)[:, None] / 8 - torch.rand(40))).exp()
    return torch.poisson(gain[:, None] * (1 + 4 * torch.rand(40)) * tuning[stimuli]), stimuli, gain


def test_s_follows_a_planted_gain_and_beats_the_twin():
    counts, stimuli, gain = neurons()
    data = split(counts, stimuli)
    run, twin = (fit(model, data, 600, likelihood="poisson", latents=4) for model in ("lognormal-normal", "vae-normal"))
    s = run.vae.posterior(data.test, covariates=data.covariates["test"], refine=False).s_mean
    assert scipy.stats.spearmanr(s, gain[-len(s) :]).statistic > 0.95
    assert run.metrics.val_loss.min() < twin.metrics.val_loss.min() - 0.3


def test_the_rate_is_the_gain_times_each_neurons_own_baseline():
    counts, _, _ = neurons(500)
    vae, z = ea.build("gamma-normal", split(counts), likelihood="poisson", latents=4), torch.randn(5, 3)
    assert vae.likelihood.level.numpy() == pytest.approx(counts[:400].mean(0).numpy(), abs=0.01)
    with torch.no_grad():
        once, thrice = (vae.x_given(z, torch.full((5,), s)) for s in (1.0, 3.0))
    torch.testing.assert_close(thrice.mean, 3 * once.mean, rtol=1e-4, atol=0)
    expected = scipy.stats.poisson(thrice.mean).logpmf(counts[:5]).sum(1)
    assert thrice.log_prob(counts[:5]).numpy() == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ea.EavaeError, match="fractions"):
        ea.build("gamma-normal", split(counts / 7), likelihood="poisson")


def test_values_that_are_no_counts_get_no_posterior_and_no_log_p():
    counts, _, _ = neurons(100)
    vae, x = ea.build("gamma-normal", split(counts), likelihood="poisson", latents=4), counts[:2]
    for call in (vae.posterior, vae.reconstruct, partial(ea.log_likelihood, vae), partial(ea.to_arviz, vae)):
        for wrong, words in ((x / 7, "fractions"), (x - 99, "go down to")):
            with pytest.raises(ea.EavaeError, match=words):
                call(wrong)
    seen = torch.arange(40) > 0
    assert vae.posterior(x.where(seen, -1), mask=seen).s_mean.isfinite().all()
    assert vae.posterior(vae.queries.background).s_mean.isfinite().all()
    assert vae.posterior(x / 7, refine=False).s_mean.isfinite().all()


@pytest.mark.parametrize("encoder", ["conditional", "mean-field"])
def test_planted_classes_lower_the_loss_and_the_run_reloads(encoder):
    x, classes = with_classes()
    data, options = split(x, classes), {"latents": 4, "encoder": encoder}
    run, blind = fit("lognormal-normal", data, 200, "run", **options), fit("lognormal-normal", split(x), 200, **options)
    assert run.metrics.val_loss.min() < blind.metrics.val_loss.min() - 3
    loaded = ea.load("run", data=data)
    known = loaded.load_data().covariates["test"]
    first, second = (each.vae.posterior(data.test, covariates=known, refine=False) for each in (run, loaded))
    assert first.z_mean.equal(second.z_mean)


@pytest.mark.parametrize("unit", [1e3, 1e-6])
def test_a_unit_that_all_columns_share_does_not_matter_to_white_noise(unit):
    x, _ = with_classes(500)
    options = {"latents": 4, "likelihood": "normal"}
    small, large = (fit("lognormal-normal", split(values), 40, **options) for values in (x, unit * (x + 5)))
    assert large.metrics.val_loss.min() - 12 * np.log(unit) == pytest.approx(small.metrics.val_loss.min(), rel=0.02)


def test_dim_pixels_are_counted_in_their_own_steps():
    vae = ea.build("gamma-normal", split(torch.randint(6, (100, 1, 6, 6)) / 255), likelihood="poisson")
    assert (vae.likelihood.per_unit, vae.queries.measure) == (255, "probability")


def test_missing_or_wrong_covariates_are_refused():
    x, classes = with_classes(100)
    vae, x = ea.build("gamma-laplace", split(x, classes)), x[:4]
    for call in (vae.posterior, vae.reconstruct, vae.model, vae.guide, vae.encode, vae.as_encoder()):
        with pytest.raises(ea.EavaeError, match="covariates"):
            call(x)
    for call in (lambda: vae.sample(2), lambda: vae.decode(torch.zeros(2, 6)), lambda: ea.log_likelihood(vae, x)):
        with pytest.raises(ea.EavaeError, match="cannot answer without"):
            call()
    for wrong, words in [
        ([0, 1, 2, 6], "the class 6"),
        ([0, 1], r"classes \(4,\)"),
        ([0.5] * 4, "float"),
    ]:
        with pytest.raises(ea.EavaeError, match=words):
            vae.posterior(x, covariates=wrong)
    with pytest.raises(ea.EavaeError, match="built without covariates"):
        ea.build("gamma-laplace", split(with_classes(100)[0])).posterior(x, covariates=classes[:4])


class Unaware(ea.EAVAE):
    """Written as the manual shows, with no word of covariates."""

    def model(self, x, *args, **kwargs):
        with pyro.plate("images", len(x)):
            s, z = pyro.sample("s", self.scale_prior), pyro.sample("z", self.z_prior())
            pyro.sample("x", self.x_given(z, s), obs=x)

    def guide(self, x, *args):
        super().guide(x)

    def x_given(self, z, s):
        return super().x_given(z, s)


class Aware(ea.EAVAE):
    def model(self, x, *args, covariates):
        pyro.deterministic("seen", covariates)
        super().model(x, *args)


class Embeds(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.of_class = nn.Linear(3, 12), nn.Embedding(6, 12)

    def forward(self, z, covariates):
        return self.linear(z) * self.of_class(covariates)


@pytest.mark.parametrize("model_class", [Unaware, Aware])
def test_covariates_and_masks_reach_a_subclass(model_class):
    x, classes = with_classes(100)
    known = {"covariates": classes[:4], "mask": torch.arange(12) < 9}
    densities = []
    for each in (ea.EAVAE, model_class):
        vae = ea.build("lognormal-normal", split(x, classes), model_class=each)
        torch.manual_seed(0)
        guide = poutine.trace(vae.guide).get_trace(x[:4], **known)
        model = poutine.trace(poutine.replay(vae.model, guide)).get_trace(x[:4], **known)
        densities.append((model.log_prob_sum(), guide.log_prob_sum()))
    torch.testing.assert_close(*densities)
    assert model_class is Unaware or model.nodes["seen"]["value"].equal(classes[:4])


@pytest.mark.parametrize("kind", ["own decoder", "conv", "several scales", "numbers"])
def test_covariates_reach_every_decoder_and_guide(kind):
    x, known = with_classes(200)
    options = {"own decoder": {"decoder": Embeds()}, "conv": {"hidden": (2, 2)}, "several scales": {"scales": 2}}
    x = x.reshape(-1, 1, 3, 4).sigmoid() if kind == "conv" else x
    known = 100 + 20 * torch.randn(200, 2) if kind == "numbers" else known
    vae = fit("lognormal-normal", split(x, known), 3, latents=4, **options.get(kind, {})).vae
    first, second = (vae.posterior(x[:6], covariates=known[rows], refine=False) for rows in (slice(6), slice(6, 12)))
    assert not first.z_mean.allclose(second.z_mean)
    z = first.z_mean
    assert not vae.decode(z, covariates=known[:6]).allclose(vae.decode(z, covariates=known[6:12]))
    assert vae.posterior(x[:2], covariates=known[:2], refine=True).z_std.isfinite().all()


def test_loudness_is_explained_away_in_speech(real_data):
    with zipfile.ZipFile(real_data / "speech" / "digits.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".wav"))
        sounds = [scipy.io.wavfile.read(io.BytesIO(archive.read(name)))[1].astype("f4") for name in names]
    windows = torch.cat([torch.tensor(sound / sound.std()).unfold(0, 64, 64) for sound in sounds])
    variances, axes = torch.linalg.eigh(windows.T.cov())
    data = split((windows @ (axes / variances.sqrt()) @ axes.T)[torch.randperm(len(windows))])
    vae = fit("gamma-laplace", data, 300, latents=65).vae
    q, loudness = vae.posterior(data.test, refine=False), data.test.std(1)
    assert vae.posterior(torch.zeros(1, 64), refine=False).z_std.square().mean() > 0.85
    assert q.z_std[loudness < loudness.quantile(0.1)].square().mean() > 0.85
    assert q.z_std[loudness > loudness.quantile(0.9)].square().mean() < 0.2
    assert scipy.stats.spearmanr(q.s_mean, loudness).statistic > 0.95


def test_a_class_that_training_never_saw_is_refused():
    x, classes = torch.randn(300, 6), 2 + 3 * (torch.arange(300) % 2)
    data = ea.Data(*x.split(100), covariates=dict(zip(("train", "val", "test"), classes.split(100))))
    ea.fit(ea.build("gamma-laplace", data), data, steps=5, detector=False, out="run")
    vae = ea.load("run").vae
    assert vae.sample(2, covariates=[2, 5]).isfinite().all()
    for absent in (0, 3, 6):
        with pytest.raises(ea.EavaeError, match=f"not trained on the class {absent}"):
            vae.posterior(x[:1], covariates=[absent])
