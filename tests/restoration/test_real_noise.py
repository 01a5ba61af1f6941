"""The noise that instruments make: correlated, scarce in photons, or with faulty pixels."""

import io

import numpy as np
import pytest
import skimage.data
from PIL import Image
from restoration.pictures import CLEAN, NOISY, SIGMA, as_bytes, covered, error
from scipy.ndimage import gaussian_filter, shift
from skimage.transform import iradon, radon, resize

import pyro_eavae as ea

pytestmark = pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")


def decibels_gained(result, noisy, clean):
    return 20 * np.log10(error(noisy, clean) / error(result.mean, clean))


def best_blur(noisy, clean):
    return min(error(gaussian_filter(noisy.astype(float), width), clean) for width in (1, 1.5, 2, 3, 4, 6))


@pytest.mark.parametrize("options", [{}, {"sigma": 12}])
def test_correlated_noise_is_removed_and_the_intervals_hold(again, rng, options):
    noise = gaussian_filter(rng.standard_normal(CLEAN.shape), 0.8)
    noisy = CLEAN + 12 * noise / noise.std()
    noisy[60:64, 60:64] = np.nan
    result = again(noisy, **options)
    assert error(result.mean) < 0.7 * 12
    assert 0.8 < covered(result).mean() < 0.95
    assert not result.doubts


def test_correlated_noise_still_grows_with_brightness(again, rng):
    clean = resize(CLEAN, (224, 224)) + 10
    noise = gaussian_filter(rng.standard_normal(clean.shape), 0.7)
    result = again(clean + np.sqrt(clean) * noise / noise.std(), second_pass=False)
    assert result.noise[0][0].variance_at(np.array([40, 200])) == pytest.approx([40, 200], rel=0.35)


def test_a_compressed_colour_picture_with_blotches(rng):
    clean = skimage.data.astronaut()[30:158, 130:258].astype(float)
    grain = gaussian_filter(rng.normal(0, 12, (128, 128, 1)), (0.6, 0.6, 0))
    blotches = gaussian_filter(rng.normal(0, 25, clean.shape), (2, 2, 0))
    content = io.BytesIO()
    Image.fromarray(as_bytes(clean + grain + blotches)).save(content, "JPEG", quality=95, subsampling=0)
    noisy = np.asarray(Image.open(content))
    (result,) = ea.restore([noisy], steps=100)
    assert decibels_gained(result, noisy, clean) > 2
    assert 0.8 < covered(result, clean).mean() < 0.95


def test_a_back_projected_phantom(again, rng):
    projections = radon(resize(skimage.data.shepp_logan_phantom(), (160, 160), anti_aliasing=True)) / 10
    counts = rng.poisson(5000 * np.exp(-projections))
    noisy, clean = iradon(-np.log(counts / 5000)), iradon(projections)
    result = again(noisy)
    assert decibels_gained(result, noisy, clean) > 6
    assert 0.8 < covered(result, clean)[clean != 0].mean() < 0.97


def test_real_camera_pictures(real_data):
    folder = real_data / "denoising" / "camera"
    if not folder.is_dir():
        pytest.skip("the camera pictures are not here")
    noisy, clean = (
        [np.asarray(Image.open(file)) for file in sorted((folder / kind).iterdir())[::4]]
        for kind in ("noisy", "reference")
    )
    results, clean = ea.restore(noisy, steps=200), np.array(clean, float)
    assert np.mean([decibels_gained(*each) for each in zip(results, noisy, clean)]) > 2
    assert 0.8 < np.mean([covered(*each) for each in zip(results, clean)]) < 0.95


@pytest.mark.parametrize("peak", [0.25, 0.8, 2])
def test_few_photons(again, rng, peak):
    clean = peak * CLEAN / CLEAN.max()
    counts = rng.poisson(clean).astype("u1")
    result = again(counts)
    assert result.mean.mean() == pytest.approx(counts.mean(), rel=0.01)
    assert error(result.mean, clean) < best_blur(counts, clean)
    assert 0.8 < covered(result, clean).mean() < 0.97


@pytest.mark.parametrize("gain", [1.3, 2.5])
def test_few_photons_whose_values_were_rounded(again, rng, gain):
    noisy = (gain * rng.poisson(0.8 * CLEAN / CLEAN.max())).round().astype("u2")
    assert again(noisy).mean.mean() == pytest.approx(noisy.mean(), rel=0.02)


def test_few_photons_that_registration_has_smeared(again, rng):
    clean = 0.8 * CLEAN / CLEAN.max()
    noisy = shift(rng.poisson(clean).astype(float), (0.3, 0.2), order=1, mode="nearest")
    result = again(noisy)
    assert decibels_gained(result, noisy, clean) > 8
    assert covered(result, clean).mean() > 0.85


def test_a_flat_dim_picture_stays_flat_in_any_units(again, rng):
    counts = rng.poisson(0.1, (96, 96))
    result = again((100 + 4 * counts).astype("u2"))
    assert result.mean.mean() - 100 == pytest.approx(4 * counts.mean(), rel=0.01)
    assert result.mean.std() < 0.04


def test_a_known_camera(again, rng):
    clean = CLEAN / 255
    noisy = rng.normal(100 + 8 * rng.poisson(clean), 3).round().astype("u2")
    result = again(noisy, gain=8, offset=100, read_noise=3)
    assert result.noise[0][0].variance_at(np.array([100, 108])) == pytest.approx([9, 73])
    assert result.mean.mean() - 100 == pytest.approx(noisy.mean() - 100, rel=0.01)
    assert error(result.mean, 100 + 8 * clean) < best_blur(noisy, 100 + 8 * clean)
    assert 0.8 < covered(result, 100 + 8 * clean).mean() < 0.97


def test_hot_and_dead_pixels_are_missing(first, again, rng):
    faults = rng.choice([0, 500, -500], NOISY.shape, p=[0.99, 0.005, 0.005])
    assert error(again(NOISY + faults).mean) < 1.08 * error(first.mean)
    assert not (first.restored.picture.suspect & ~first.restored.picture.real).any()


def spots(width, height):
    """36 of them, on a background of 100, in sds of the noise."""
    offsets = (np.arange(96) % 16 - 8.0) ** 2
    return 100 + height * SIGMA * np.exp(-np.add.outer(offsets, offsets) / (2 * width**2))


CENTRES = np.s_[8::16, 8::16]


@pytest.mark.parametrize(("width", "height"), [(0.5, 10), (0.5, 20), (0.5, 100), (0.6, 12), (0.7, 8), (1, 12)])
def test_small_real_spots_are_kept(again, rng, width, height):
    result = again(rng.normal(spots(width, height), SIGMA))
    assert np.quantile(result.mean[CENTRES] - 100, 0.1) > 0.6 * height * SIGMA


@pytest.mark.parametrize(("width", "height"), [(0.01, 8), (0.01, 100), (0.4, 20)])
def test_the_interval_of_a_pixel_that_may_be_hot_or_real_holds_both(again, rng, width, height):
    result = again(rng.normal(clean := spots(width, height), SIGMA))
    assert covered(result, clean)[CENTRES].mean() > 0.85
    assert covered(result, 100)[CENTRES].mean() > 0.8


def test_hot_pixels_among_stars_are_filled(again, rng):
    noisy = rng.normal(spots(0.5, 30), SIGMA)
    noisy[16::32, 16::32] += 30 * SIGMA
    result = again(noisy)
    assert np.abs(result.mean[16::32, 16::32] - 100).max() < SIGMA
    assert result.mean[CENTRES].min() > 25 * SIGMA


def crowded_spots(rng, peak, background):
    """One for every 7×7 pixels, so that no block is without. It returns the picture, and where they are."""
    centres = rng.random((192, 192)) < 1 / 49
    return background + peak * 2 * np.pi * 0.8**2 * gaussian_filter(centres.astype(float), 0.8), centres


@pytest.mark.parametrize(("peak", "background", "sd"), [(20, 0.1, None), (200, 5, None), (100, 20, 10)])
def test_crowded_spots_are_not_taken_for_noise(again, rng, peak, background, sd):
    clean, centres = crowded_spots(rng, peak, background)
    noisy = rng.normal(clean, sd) if sd else rng.poisson(clean).astype("u2")
    result = again(noisy)
    assert result.sigma == pytest.approx(error(noisy, clean), rel=0.1)
    assert result.mean[centres].mean() > 0.8 * clean[centres].mean()


def test_white_dots_on_black_are_not_taken_for_photons(again, rng):
    dots = 255 * (rng.random((96, 96)) < 0.01).astype("u1")
    assert np.array_equal(again(dots).mean, dots)


def test_faint_noise_on_black_is_not_taken_for_photons(again, rng):
    chalk = 1.6 * (155.0 - skimage.data.page()).clip(0)
    assert again(as_bytes(rng.normal(chalk, 1))).sigma < 2
