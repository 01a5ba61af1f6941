"""The `structured` likelihood of pictures: its level, its blend of variances, and how its spectrum is measured."""

import pytest
import torch
from models.untrained import assert_close, frozen_model_of

SHAPE = (2, 6, 7)
LEVELS = torch.tensor([0.3, 0.6]).reshape(2, 1, 1)


def centred(pictures):
    return pictures - pictures.mean((-2, -1), keepdim=True)


def pictures(count=200, level_sd=0.2):
    return LEVELS + level_sd * torch.randn(count, 2, 1, 1) + centred(0.05 * torch.randn(count, *SHAPE))


def rough(count):
    return torch.randn(count, *SHAPE).cumsum(-1).cumsum(-2) / 20


@pytest.fixture
def likelihood():
    return frozen_model_of(pictures()).likelihood


def test_the_background_is_each_channels_mean_and_the_signal_has_no_level_of_its_own():
    x, signal = pictures(), torch.randn(3, *SHAPE) + 5
    vae = frozen_model_of(x)
    level = x.mean((0, 2, 3))[:, None, None]
    assert_close(vae.queries.background, level)
    assert_close(vae.likelihood.background, level)
    assert_close(vae.likelihood(signal).mean, level + centred(signal))
    assert_close(vae.likelihood.linearised(x)[0], centred(x))


def test_the_flat_level_varies_as_much_as_that_of_the_training_pictures():
    x = pictures()
    spectrum = frozen_model_of(x).likelihood(torch.zeros(SHAPE)).spectrum
    levels = x.mean((2, 3))
    assert_close(spectrum[:, 0, 0] / x[0].numel(), levels.var(0, correction=0).mean())


def test_pictures_of_one_level_leave_room_for_another_in_proportion_to_their_contrast():
    x = pictures(level_sd=0)
    faint, strong = (frozen_model_of(gain * x).likelihood.level_variance for gain in (1, 3))
    assert centred(x).var() / 100 < faint < centred(x).var()
    assert_close(strong / faint, 9, rtol=1e-3)


def test_blank_pictures_have_a_finite_density():
    likelihood = frozen_model_of(torch.zeros(10, *SHAPE)).likelihood
    assert likelihood(torch.zeros(SHAPE)).log_prob(pictures(2)).isfinite().all()


@pytest.mark.parametrize("correlation", [0, 0.3, 1])
def test_the_variances_move_geometrically_from_their_mean_to_the_spectrum(likelihood, correlation):
    spectrum = likelihood.spectrum.copy_(torch.randn(SHAPE).exp()).clone()
    likelihood.correlation.fill_(correlation)
    expected = spectrum.mean() ** (1 - correlation) * spectrum**correlation
    assert_close(likelihood(torch.zeros(SHAPE)).spectrum.flatten(1)[:, 1:], expected.flatten(1)[:, 1:])
    assert_close(likelihood.linearised(pictures(2))[1] ** 2, spectrum.mean())


def test_the_first_spectrum_is_of_what_principal_components_leave_in_other_pictures():
    patterns = centred(torch.randn(3, *SHAPE))
    x = 0.5 + torch.tensordot(torch.randn(200, 3), patterns, 1) + 0.01 * torch.randn(200, *SHAPE)
    enough, too_few = (frozen_model_of(x, latents=latents).likelihood.spectrum.mean() for latents in (3, 2))
    assert_close(enough, 1e-4, rtol=0.12, atol=0)
    assert too_few > 0.1
    few = 0.5 + 0.1 * torch.randn(10, *SHAPE)  # five components would leave nothing of five pictures
    assert_close(frozen_model_of(few, latents=5).likelihood.spectrum.mean(), 0.01, rtol=0.25, atol=0)


def test_the_basis_comes_from_the_seen_residuals_and_the_variances_from_the_held_out_ones(likelihood):
    seen, held_out = rough(300), 0.3 * torch.randn(1500, *SHAPE) + 5 * torch.randn(1500, 2, 1, 1)
    likelihood.measure_spectrum(seen, held_out)
    drawn = likelihood(torch.zeros(SHAPE))
    assert_close(drawn.spectrum.flatten(1)[:, 1:], 0.09, rtol=0.15)
    for dim, vectors in ((2, drawn.basis.rows), (3, drawn.basis.columns)):
        lines = centred(seen).movedim(dim, -1).flatten(0, -2) @ vectors[:, 1:]
        products = lines.T @ lines
        assert_close(products / products.max(), products.diag().diag() / products.max(), atol=1e-4)


def test_many_pictures_give_each_coefficient_its_own_variance_and_few_give_it_its_neighbours(likelihood):
    seen = rough(100)
    likelihood.measure_spectrum(seen, seen)
    basis, variances = likelihood(torch.zeros(SHAPE)).basis, torch.ones(SHAPE)
    variances[:, 3, 4] = 5

    def measured(count):
        likelihood.measure_spectrum(seen, basis.pictures(variances.sqrt() * torch.randn(count, *SHAPE).sign()))
        return likelihood.spectrum.clone()

    many, few = measured(2000), measured(2)
    assert_close(many.flatten(1)[:, 1:], variances.flatten(1)[:, 1:], rtol=0.02)
    assert (few[:, 3, 4] < 2).all()
    assert (few[:, 3, 3] > 1.05).all()
    assert_close(few[:, -1, 0], 1)  # in a corner, the neighbours are those inside the picture


def test_a_loud_picture_hardly_moves_the_spectrum_and_a_faint_or_blank_one_is_not_raised(likelihood):
    seen, held_out = rough(100), torch.randn(60, *SHAPE)

    def mean_variance(gains):
        likelihood.measure_spectrum(seen, held_out * torch.tensor(gains + [1] * (60 - len(gains))).reshape(-1, 1, 1, 1))
        return likelihood.spectrum.mean().item()

    usual = mean_variance([])
    assert usual < mean_variance([8.0]) < 1.08 * usual
    assert mean_variance([0.1] * 10 + [0] * 10) == pytest.approx(usual * 40 / 60, rel=0.05)


def test_a_coefficient_that_never_varies_keeps_a_share_of_the_mean_variance(likelihood):
    stripes = torch.randn(50, 2, 6, 1).expand(-1, *SHAPE)
    least = []
    for gain in (10, 100):
        likelihood.measure_spectrum(stripes, gain * stripes)
        least.append(likelihood.spectrum.min() / likelihood.spectrum.mean())
    assert least[0] > 1e-6
    assert_close(least[1], least[0], rtol=0.01, atol=0)
