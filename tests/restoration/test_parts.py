"""The parts of `restore`, against closed forms and planted noise."""

import numpy as np
import pyro.distributions as dist
import pytest
import skimage.data
import torch
from restoration.pictures import as_bytes
from scipy.ndimage import gaussian_filter

import pyro_eavae as ea
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.observations import Observations
from pyro_eavae.restoration.estimation import estimate_noise
from pyro_eavae.restoration.missing import fill_smoothly
from pyro_eavae.restoration.nl_ridge import Grouping, similar_patches
from pyro_eavae.restoration.noise import Noise
from pyro_eavae.restoration.planes import measure_noise
from pyro_eavae.restoration.spectrum import covariance_power

CAMERA = skimage.data.camera().reshape(256, 2, 256, 2).mean((1, 3))
SIDE, UNITS = 4, 16


def small_model(name, scales=1):
    data = ea.Data(*torch.randn(3, 20, 1, SIDE, SIDE), Preparation("unscaled"))
    latents = UNITS + scales * ("vae" not in name)
    vae = ea.build(name, data, latents=latents, scales=scales, network="orthogonal", encoder="wiener", sigma=1.0)
    with torch.no_grad():
        vae.decoder.rotation.normal_(0, 10)
        vae.decoder.log_amplitude.normal_()
    return vae.requires_grad_(False)


def noise_of(noisy, seen=None):
    seen = np.ones(noisy.shape, bool) if seen is None else seen
    return estimate_noise(noisy[None], seen[None])[0]


@pytest.mark.parametrize("missing", [0, 0.4, 1])
def test_the_guide_of_z_is_the_exact_posterior(missing):
    vae, x = small_model("lognormal-normal", scales=3), 3 * torch.randn(5, 1, SIDE, SIDE)
    seen, s = torch.rand_like(x) >= missing, torch.randn(5, 3).exp()
    guide = vae.encode(x.where(seen, torch.nan), seen).z(s)
    filters = (seen.flatten(1)[..., None] * vae.decoder.weight * vae.scale.gains(s)[:, None]).double()
    precision = torch.eye(UNITS) + filters.mT @ filters
    mean = torch.linalg.solve(precision, filters.mT @ x.double().view(5, -1, 1))[..., 0]
    exact = dist.MultivariateNormal(mean, precision_matrix=precision)
    draws = guide.sample((4000,))
    assert guide.mean.double().allclose(exact.mean, atol=1e-3)
    assert guide.variance.double().allclose(exact.variance, rtol=1e-2)
    assert guide.log_prob(draws[:9]).double().allclose(exact.log_prob(draws[:9].double()), atol=0.02)
    assert exact.log_prob(draws.double()).mean(0).allclose(-exact.entropy(), atol=0.2)


@pytest.mark.parametrize("missing", [0, 0.4])
def test_the_guide_is_exact_under_correlated_noise(missing):
    vae, x = small_model("vae-normal"), 3 * torch.randn(1, 1, SIDE, SIDE)
    seen = torch.rand_like(x) >= missing
    axes, sds = torch.linalg.qr(torch.randn(UNITS, UNITS)).Q, torch.linspace(0.2, 2, UNITS)
    guide = vae.encoder(Observations(x, seen), vae.parts.generative, axes / sds @ axes.T).z(None)
    root = (axes * sds @ axes.T)[seen.flatten()].double()
    filters, noise = root @ vae.decoder.weight.double(), root @ root.T
    gain = filters.T @ torch.linalg.inv(filters @ filters.T + noise)
    assert guide.mean[0].double().allclose(gain @ x[seen].double(), atol=1e-3)
    assert guide.variance[0].double().allclose(1 - (gain @ filters).diagonal(), atol=1e-3)


def test_the_guide_is_exact_for_a_laplace_prior():
    vae, x = small_model("vae-laplace"), 3 * torch.randn(5, 1, SIDE, SIDE)
    guide = vae.encode(x).z(None)
    z = guide.sample((6,))
    evidence = vae.x_given(z, None).log_prob(x) + vae.z_prior().log_prob(z) - guide.log_prob(z)
    assert evidence.std(0).max() < 0.01  # p(x, z) / q(z) is the same for every z


def test_a_hole_widens_the_posterior():
    vae, x = small_model("lognormal-normal", scales=3), torch.randn(5, 1, SIDE, SIDE)
    seen = torch.arange(SIDE) > 1
    assert (vae.posterior(x, mask=seen, refine=False).width > vae.posterior(x, refine=False).width).all()


@pytest.mark.parametrize("missing", [0, 0.3])
@pytest.mark.parametrize("sigma", [8, 40])
def test_constant_noise_is_measured(rng, sigma, missing):
    noise = noise_of(rng.normal(CAMERA, sigma), rng.random(CAMERA.shape) >= missing)
    assert noise.sd == pytest.approx(sigma, rel=0.06)
    assert (noise.slope, noise.limits) == (0, (-np.inf, np.inf))


@pytest.mark.parametrize("photons", [0.5, 4, 100])
def test_photon_noise_is_measured(rng, photons):
    clean = CAMERA / 255 * photons
    noise = noise_of(3 * rng.poisson(clean).astype("u2"))
    levels = 3 * photons * np.array([0.3, 0.8])
    assert noise.variance_at(levels) == pytest.approx(3 * levels, rel=0.12)


def test_the_covariance_of_correlated_noise_is_measured(rng):
    noisy = CAMERA + gaussian_filter(rng.normal(0, 30, CAMERA.shape), (0.6, 1))
    noise = measure_noise(noisy[None, None], np.ones((1, 1, *CAMERA.shape), bool), None)
    assert noise.channels[0].sd == pytest.approx(np.std(noisy - CAMERA), rel=0.12)
    correlations = covariance_power(noise.spectra[0], 1)[44, [44, 45, 54]]
    assert (correlations[1:] / correlations[0]).tolist() == pytest.approx([np.exp(-1 / 4), 0.45], abs=0.07)


@pytest.mark.parametrize("sigma", [3, 10, 25])
@pytest.mark.parametrize("name", ["camera", "brick", "grass", "gravel", "chelsea", "immunohistochemistry"])
def test_texture_is_not_taken_for_correlated_noise(rng, name, sigma):
    noisy = np.atleast_3d(rng.normal(getattr(skimage.data, name)()[100:228, 200:328], sigma)).transpose(2, 0, 1)
    assert measure_noise(noisy[None], np.ones((1, *noisy.shape), bool), None).is_white


@pytest.mark.parametrize(("name", "width"), [("coins", 1.5), ("gravel", 3), ("astronaut", 2), ("chelsea", 2)])
def test_a_blurred_picture_is_not_taken_for_correlated_noise(rng, name, width):
    sharp = np.atleast_3d(getattr(skimage.data, name)()[:200, 100:300]).transpose(2, 0, 1).astype(float)
    noisy = rng.normal(gaussian_filter(sharp, (0, width, width)), 0.05)[None]
    noise = measure_noise(noisy, np.ones(noisy.shape, bool), None)
    assert noise.channels[0].sd == pytest.approx(0.05, rel=0.35)


def test_coarse_noise_is_not_taken_for_a_blurred_picture(rng):
    blotches = gaussian_filter(rng.standard_normal(CAMERA.shape), 2.5)
    noisy = (CAMERA + 12 * blotches / blotches.std())[None, None]
    assert measure_noise(noisy, np.ones(noisy.shape, bool), None).channels[0].sd == pytest.approx(12, rel=0.2)


def test_unrelated_textured_channels_are_not_a_cameras_blotches(rng):
    textures = [skimage.data.gravel()[:128, :128], skimage.data.grass()[:128, :128], CAMERA[30:158, 80:208]]
    noisy = rng.normal(textures, 4)[None]
    assert measure_noise(noisy, np.ones(noisy.shape, bool), None).is_white


def test_saturation_and_padding_do_not_pass_for_quiet(rng):
    noisy = np.pad(rng.normal(1.4 * CAMERA, 20).clip(0, 255).round().astype("u1"), 60)
    noise = noise_of(noisy)
    assert np.sqrt(noise.variance_at(np.array([60, 220]))) == pytest.approx(20, rel=0.08)
    assert noise.limits == (0, 255)


@pytest.mark.parametrize(("sigma", "brightest"), [(25, 20), (50, 40)])
def test_clipped_noise_in_the_dark_is_not_taken_for_photons(rng, sigma, brightest):
    noise = noise_of(as_bytes(rng.normal(CAMERA / 255 * brightest, sigma)))
    assert (noise.sd, noise.slope) == (pytest.approx(sigma, rel=0.05), 0)


def test_stabilising_gives_unit_noise_and_is_undone_without_bias(rng):
    noise = Noise(variance=10, slope=1, level=10, least=0, most=200)
    levels = np.array([0.3, 5, 100])
    readings = noise.stabilise(rng.poisson(levels, (100_000, 3)))
    assert readings.std(0)[1:] == pytest.approx(1, abs=0.02)
    assert noise.unstabilise(readings.mean(0)) == pytest.approx(levels, rel=0.02)


def test_clipping_is_undone_without_bias(rng):
    noise = Noise(variance=400, slope=0, level=100, least=0, most=255, clips_below=True, clips_above=True)
    levels = np.array([5, 100, 245])
    readings = noise.stabilise(rng.normal(levels, 20, (100_000, 3)).clip(0, 255))
    assert noise.unstabilise(readings.mean(0)) == pytest.approx(levels, abs=0.4)


def test_a_smooth_fill_stays_within_what_was_seen():
    plane, seen = torch.linspace(3, 4, 37).expand(21, 37), torch.rand(21, 37) > 0.5
    seen[2:19, 5:30] = False
    filled = fill_smoothly(plane.where(seen, torch.nan), seen)
    assert filled[seen].equal(plane[seen])
    assert (filled - plane).abs().max() < 0.25


def test_a_repeating_pattern_finds_its_repeats():
    plane = torch.randn(7, 7).repeat(6, 6)
    groups = similar_patches(plane[None], Grouping(side=5, members=3, stride=4, radius=8, boost=1))
    rows, columns = groups // 38 % 7, groups % 38 % 7
    assert (rows == rows[:, :1]).all()
    assert (columns == columns[:, :1]).all()
