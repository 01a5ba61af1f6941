import math
from types import SimpleNamespace

import numpy as np
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from helpers import linear_model

import pyro_eavae as ea
from pyro_eavae.batching import contrast
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.experiments import classifier, normalisation
from pyro_eavae.experiments.ambiguity import average_image, corruption, count_peaks, morphing
from pyro_eavae.experiments.contrast import contrast_response, scale_response
from pyro_eavae.experiments.domains import auroc, compare_sharpness, foreign_domains, second_mode, sharpness
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.experiments.gratings import gratings
from pyro_eavae.experiments.normalisation import bow_ties, conditional_sds, normalisation_index, slopes
from pyro_eavae.experiments.representation import filters, latent_maps, localisation, orientation
from pyro_eavae.models.guides.mean_field import Encoding


@pytest.fixture
def planted(monkeypatch):
    """Three classes of 8×8 images, and a model whose width is exp(−20 · contrast) and whose mean reads the class."""
    labels = torch.arange(900) % 3
    patterns = torch.linalg.qr(torch.randn(64, 3))[0].T
    x = (0.5 + (1 + 0.1 * torch.rand(900, 1)) * patterns[labels]).reshape(-1, 1, 8, 8)
    data = ea.Data(*x.split(300), labels=dict(zip(("train", "val", "test"), labels.split(300))))

    class Planted(ea.EAVAE):
        def encode(self, x, *_, **__):
            z = dist.Normal((x.flatten(1) - 0.5) @ patterns.T, torch.exp(-20 * contrast(x))[:, None])
            return Encoding(dist.LogNormal((8 * contrast(x) + 1e-6).log(), 0.01), lambda _: z.to_event(1))

    vae = ea.build("lognormal-normal", data, network="dense", latents=4, sigma=0.01, model_class=Planted)
    vae.decoder.load_state_dict({"weight": patterns.T, "bias": torch.zeros(64)})
    foreign = {"flat": torch.full((20, 1, 8, 8), 0.5), "loud": 3 * x[:30]}
    monkeypatch.setattr("pyro_eavae.experiments.domains.foreign_images", lambda *_: foreign)
    return Evaluation(vae, data)


def test_1_a_linear_gaussian_model_has_constant_noise_variance():
    vae, data = linear_model(sigma=0.5)
    result = contrast_response(Evaluation(vae, data))
    exact = (1 / (1 + torch.linspace(0.6, 1.5, 3) ** 2 / 0.25)).mean().item()
    assert [*result["noise_variance"].values, result["blank"], result["top_tenth"]] == pytest.approx(
        [exact] * 22, rel=1e-4
    )
    assert result["signal_mean"][-1] > 2 * result["signal_mean"][0]
    assert result["signal_variance"].mean() == pytest.approx(1 - exact, rel=0.1)


def test_2_silent_units_are_not_informative_and_the_closed_form_is_the_ablation(monkeypatch):
    vae, data = linear_model("gamma-normal")
    vae.decoder.weight.data[:, 1] *= 1e-3
    data = ea.Data(data.train, data.val, data.test[:200])
    evaluation = Evaluation(vae, data)
    assert evaluation.informative.tolist() == [0, 2]
    assert filters(evaluation)["informative_units"] == 2
    monkeypatch.setattr(Evaluation, "filters", None)
    assert Evaluation(vae, data).unit_effects == pytest.approx(evaluation.unit_effects, abs=1e-4)


def test_2_localisation_and_orientation_of_known_shapes():
    dot, grating = torch.zeros(2, 1, 1, 10, 10)
    dot[..., 4, 4] = 1
    grating += torch.cos(2 * math.pi * (torch.arange(10) + torch.arange(10)[:, None]) / 5)
    assert localisation(torch.cat([dot, torch.ones_like(dot)])) == pytest.approx([1, 0.1])
    assert orientation(dot) < 0.05
    assert orientation(grating) == pytest.approx([1], abs=1e-5)


def test_3_scale(planted):
    result = scale_response(planted)
    assert result["rank_correlation"] == pytest.approx(1, abs=1e-3)
    assert result["growth"] == pytest.approx(1.095 / 1.005, rel=0.05)  # the guide's s is in proportion to contrast
    faintest = planted.vae.posterior(planted.x[planted.contrast.argmin()][None])  # refined, and so not the guide's
    assert result["s_mean"][0] == pytest.approx(faintest.s_mean.item(), rel=0.02)
    assert (result["s_high"] - result["s_low"]).values == pytest.approx(3.29 * result["s_sd"].values, rel=0.12)


def test_4_the_average_image(planted):
    result = average_image(planted)
    assert result["share_wider"] == 0
    assert result["average_width"] == pytest.approx(math.exp(-20 * contrast(planted.x.mean(0))), rel=1e-4)


def test_5_peaks_on_made_up_curves_and_a_planted_model(planted):
    share = np.linspace(0, 1, 51)
    curves = np.stack(
        [*(-((share - peak) ** 2) for peak in (0.5, 0.3, 0.9, 1.4)), (share - 0.5) ** 2, share, 0 * share + 0.3]
    )
    assert count_peaks(curves, np.array([0.05, 0.25, 0.5])).tolist() == [1, 2, 3]
    result = morphing(planted)
    assert result["central_peaks"] == result["pairs"] == 3


def test_6_full_blur_removes_all_contrast(planted):
    result = corruption(planted)
    assert result["blur_width"][-1] == pytest.approx(1, abs=1e-3)
    assert result["blur_ratio"] == pytest.approx(1 / planted.q.width.mean().item(), rel=1e-3)
    assert result["noise_width"][0] == pytest.approx(result["blur_width"][0].item(), rel=1e-4)


def test_6_the_controls_tell_fading_from_noise(planted):
    """The planted width falls with contrast, so it knows nothing of noise."""
    result = corruption(planted)
    assert result["rescaling_alone_ratio"] > 5 and result["noise_alone_ratio"] < 0.01
    clean, noisy, faded = (
        torch.tensor(result["examples"].values[row, level]) for row, level in [(2, 0), (2, -1), (3, -1)]
    )
    assert (noisy - clean).std() == pytest.approx(1, rel=0.25)
    assert torch.stack([clean.flatten(), faded.flatten()]).corrcoef()[0, 1] == pytest.approx(1)


def test_7_domains(planted):
    assert auroc(torch.tensor([0.0, 2]), torch.tensor([1.0, 3])) == 0.75
    result = xr.Dataset(foreign_domains(planted))
    assert result["auroc"].sel(domain=["flat", "loud"]).values.tolist() == [1, 0]
    assert result["relative_width"].sel(domain="flat") == pytest.approx(1, rel=0.02)
    assert result["foreign_scale"] == pytest.approx(3 * result["scale"].sel(domain="test set").item(), rel=0.02)
    eavae, twin = (result.assign(sharpness=("domain", values)) for values in ([9, 1, 3, 4], [1, 2, 4, 8]))
    assert xr.Dataset(compare_sharpness(eavae, twin)).to_dataarray().values.tolist() == [3, 4]


def test_7_two_modes_are_told_from_one_however_narrow_or_skewed():
    generator = np.random.default_rng(0)
    normal = generator.normal(size=2000)
    for single in (normal, 1e-3 * normal, np.exp(normal), generator.uniform(size=2000), np.ones(50)):
        assert second_mode(single) < 3
    double = normal + 5 * (np.arange(2000) % 4 == 0)
    assert second_mode(double) > 6
    assert second_mode(1e-3 * double + 7) == pytest.approx(second_mode(double), rel=0.01)
    assert second_mode(np.where(normal > 1, 2.5, normal)) > 3  # a pile at an end counts


def test_7_sharpness_is_the_step_between_pixels():
    board = ((torch.arange(6) + torch.arange(6)[:, None]) % 2).float()
    assert sharpness(torch.stack([0.3 * board] * 2)[:, None]) == pytest.approx(0.3)
    assert sharpness(torch.ones(2, 1, 6, 6)) == 0


def test_8_contrast_that_only_s_carries():
    vae, data = linear_model("lognormal-normal", units=2)
    vae.decoder.load_state_dict({"weight": torch.zeros(9, 2), "bias": torch.randn(9)})
    result = xr.Dataset(latent_maps(Evaluation(vae, data)))
    assert result["evenest"] < 1e-5
    along_s = result["maps"].sel(plane="z1, s")[:, 0]
    assert along_s[-1] / along_s[0] == pytest.approx(math.exp(4), rel=0.05)
    vae, data = linear_model()
    assert latent_maps(Evaluation(vae, data))["evenest"] > 0.3


def test_9_entropy_is_low_for_a_class_and_high_between(planted, monkeypatch):
    monkeypatch.setattr(classifier, "DRAWS", 100)
    result = xr.Dataset(classifier.classifier_entropy(planted))
    assert result["accuracy"] == 1
    assert result["domain_entropy"].sel(domain="test set") < 0.05
    assert result["domain_entropy"].sel(domain="flat") == pytest.approx(math.log(3), abs=0.06)
    assert result["mid_blend"] > 0.6
    surer = result.assign(summed_entropy=0.9 * result["summed_entropy"])
    assert classifier.compare_entropy(result, surer)["t"] > 10


def test_10_and_12_a_shared_scale_is_a_bow_tie_that_normalising_removes():
    scale, z = torch.randn(20_000, 1).exp(), torch.randn(20_000, 30)
    assert conditional_sds(*z[:, :2].T) == pytest.approx([1, 1], abs=0.03)
    evaluation = SimpleNamespace(
        responses=scale * z,
        q=SimpleNamespace(z_mean=z),
        informative=torch.arange(30),
        contrast=scale[:, 0],
        noise_level=0.3,
    )
    result = bow_ties(evaluation)
    assert result["linear_gap"] > 0.8
    assert abs(result["gap"]) < 0.02
    assert slopes(evaluation.responses, z + 3) == pytest.approx(1 / scale[:, 0], rel=1e-3)
    assert normalisation_index(evaluation)["contrast_correlation"] == pytest.approx(-1, abs=1e-3)
    evaluation.responses[:5] *= 1e-8
    evaluation.contrast[:5] *= 1e-8
    assert normalisation_index(evaluation)["by_contrast"].max() <= 1 / float(scale[5:].min())


def test_11_the_fit_recovers_planted_weights():
    responses = torch.randn(5000, 1).exp() * torch.randn(5000, 6)
    weights = (0.02 + 0.1 * torch.rand(6, 6)).fill_diagonal_(0)
    mean = responses / (responses.square() @ weights + 0.5).sqrt()
    found, floor = normalisation.fit_normalisation(responses, mean, torch.arange(6))
    torch.testing.assert_close(found, weights.expand(5, 6, 6), rtol=0.05, atol=1e-3)
    assert floor.flatten() == pytest.approx([0.5] * 5, rel=0.05)
    low, high = (xr.Dataset({"weights": (("fit", "weight"), np.arange(10.0) + [[start]] * 5)}) for start in (0, 6))
    assert normalisation.compare_weights(high, low)["distance"] == pytest.approx(0.6)


@pytest.mark.parametrize("normalises", [False, True])
def test_13_only_normalisation_suppresses_and_saturates(normalises):
    places = torch.arange(9.0) - 4
    gabor = torch.exp(-(places**2 + places[:, None] ** 2) / 4) * torch.sin(2 * math.pi * places / 4)
    columns = torch.stack([gabor, gabor.T]).flatten(1)
    data = ea.Data(*torch.randn(3, 100, 1, 9, 9), Preparation("patches", whitening=torch.eye(81)), "patches")

    class Planted(ea.EAVAE):
        def encode(self, x, *_, **__):
            gain = 1 / (1 + 20 * normalises * x.square().mean((1, 2, 3))[:, None]).sqrt()
            z = dist.Normal(gain * (x.flatten(1) @ columns.T), gain.expand(-1, 2))
            return Encoding(None, lambda _: z.to_event(1))

    vae = ea.build("vae-normal", data, latents=2, encoder="mean-field", model_class=Planted)
    vae.decoder.load_state_dict({"weight": columns.T, "bias": torch.zeros(81)})
    evaluation = Evaluation(vae, data)
    result = xr.Dataset(gratings(evaluation))
    power = 20 * normalises * float(evaluation.contrast.quantile(0.95)) ** 2  # of a grating at full contrast
    assert result["last_doubling"] == pytest.approx(2 * math.sqrt((1 + power / 4) / (1 + power)), rel=0.02)
    assert result["cross_suppression"] == pytest.approx(1 - math.sqrt((1 + power / 4) / (1 + power / 2)), abs=0.02)
    assert result["quenching"] == pytest.approx(1 / (1 + power), rel=0.15)
    assert result["broadening"] == pytest.approx(1, abs=0.03)
    assert result["tuning"].idxmax("turn").values.tolist() == [0, 0, 0]
    assert result["linear_surround_suppression"] < 0.02
    assert result["surround_suppression"] > 0.1 if normalises else result["surround_suppression"] < 0.02
