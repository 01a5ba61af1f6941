"""The audit, on right, too narrow, too wide and biased guides."""

import numpy as np
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from helpers import linear_model

import pyro_eavae as ea
from pyro_eavae.diagnostics.audit import AuditSettings, agreement, audit_guide, overall
from pyro_eavae.diagnostics.sbc import rank_histogram, uniformity
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.report.audit import in_words

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed form")

# The shift of the mean, in true sds, and the factor on the sd.
GUIDES = {"right": (0, 1), "too narrow": (0, 0.6), "too wide": (0, 1.6), "biased": (1, 1)}


def distorted(shift, factor):
    """The exact guide of `linear_model`, moved and stretched by a transform, as a flow would be."""

    class Distorted(ea.EAVAE):
        def z_guide(self, encoding, s):
            exact = encoding.z(s)
            offset = (1 - factor) * exact.mean + shift * exact.stddev
            return dist.TransformedDistribution(exact, dist.transforms.AffineTransform(offset, factor))

    return Distorted


def audited(vae, data, **settings):
    return audit_guide(Evaluation(vae, data), data.observations("test"), AuditSettings(**settings))


@pytest.mark.parametrize("guide", GUIDES)
def test_agreement_matches_the_normal_distribution(guide):
    shift, factor = GUIDES[guide]
    found = agreement(shift + factor * torch.randn(40_000, 2), torch.randn(40_000, 2))
    mass = [
        np.diff(scipy.stats.norm.cdf(scipy.stats.norm.interval(level, shift, factor))).item() for level in (0.5, 0.9)
    ]
    assert torch.stack(list(found.values())).mean(1) == pytest.approx([factor, shift, *mass], abs=0.02)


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
    shift, factor = GUIDES[guide]
    vae, data = linear_model(model_class=distorted(shift, factor))
    result = audited(vae, data, images=15, draws=200, chains=6, nuts_images=0)
    assert set(result["verdict"].values) == {"pass" if guide == "right" else f"z {guide}"}
    assert overall(result) == ("pass" if guide == "right" else "fail")
    kl = 3 * ((factor**2 + shift**2 - 1) / 2 - np.log(factor))
    assert result["elbo_gap"].mean() == pytest.approx(kl, abs=0.12)
    assert (result["z_rank_p"] > 0.01) == (guide == "right")
    if guide != "right":
        assert "only refine=False" in in_words(result, (1, 1), False, is_default=False)[0]
        assert "pass refine=True" in in_words(result, (1, 1), False, is_default=True)[0]


# The shift of log s, in its sds, and the factor on that sd.
SCALE_GUIDES = {"too narrow": (0, 0.7), "too wide": (0, 1.35), "biased": (1, 1)}


@pytest.mark.parametrize("fault", [None, *SCALE_GUIDES])
def test_a_wrong_guide_of_the_scale_fails(fault):
    """With a decoder that draws nothing, the posterior is the prior."""
    shift, factor = SCALE_GUIDES.get(fault, (0, 1))
    vae, data = linear_model("lognormal-normal", scale_prior=dist.LogNormal(0.0, 0.1))
    vae.decoder.weight.data.mul_(1e-3)
    vae.encoder.s_head.forward = lambda response, _: (
        torch.full((len(response), 1), 0.1 * shift),
        torch.full((len(response), 1), 0.1 * factor),
    )
    result = audited(vae, data, images=15, draws=120, chains=8, nuts_images=0)
    assert set(result["verdict"].values) - {"unknown"} == {f"s {fault}" if fault else "pass"}


def test_refining_mends_a_guide_that_fails_and_nuts_must_agree(monkeypatch):
    vae, data = linear_model(orthogonal=False, model_class=distorted(1, 0.6))
    settings = {"refine": True, "images": 10, "draws": 150, "chains": 8, "nuts_images": 1}
    assert overall(audited(vae, data, **settings)) == "pass"
    monkeypatch.setattr("pyro_eavae.diagnostics.audit.sample_nuts", lambda _, ours, __: {"z": ours["z"] + 1})
    result = audited(vae, data, **settings)
    assert overall(result) == "unknown"
    assert "NUTS disagree" in in_words(result, (1, 1), False, False)[0]


@pytest.mark.filterwarnings("ignore:.*collapsed")
def test_a_prior_that_overflows_is_audited_all_the_same(tiny):
    run = ea.fit(ea.build("gamma-laplace", tiny, scale_prior=dist.InverseGamma(1e-3, 1e-3)), tiny, steps=5)
    report = ea.audit(run, "out", images=5, draws=4, nuts_images=0)
    assert report.facts["verdict"] == "unknown"
    assert "too large for floating point" in report["calibration"].notes[-1]
    with pytest.raises(ea.EavaeError, match="chains × draws × latents is limited"):
        ea.audit(ea.fit(ea.build("vae-normal", tiny, latents=60), tiny, steps=1), draws=20_000, chains=64)


def test_chains_that_did_not_converge_never_pass():
    vae, data = linear_model()
    result = audited(vae, data, images=5, draws=10, nuts_images=0)
    assert overall(result) == "unknown"
    assert "unknown" in in_words(result, (1, 1), False, False)[0]
    assert "tempered" in in_words(result, (4, 1), False, False)[-1]
    assert "tempered" not in " ".join(in_words(result, (1, 1), False, False))
