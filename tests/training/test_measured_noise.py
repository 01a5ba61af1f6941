"""The spectrum of a structured likelihood: white at first, then blended in, and measured on the right residuals."""

import pytest
import torch

import pyro_eavae as ea
from pyro_eavae.training import loop, noise
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.step import TrainingStep


@pytest.fixture
def data():
    return ea.Data(*(0.5 + sd * torch.randn(200, 1, 4, 4) for sd in (0.05, 0.1, 0.15)))


def model(data):
    return ea.build("vae-normal", data, network="dense", encoder="mean-field", hidden=(4,), latents=2)


def blank(data):
    """It draws nothing, so its residuals are the pictures' own patterns."""
    vae = model(data)
    for weight in vae.decoder.parameters():
        weight.data.zero_()
    return vae


def variance(vae):
    """Without the flat component, which is the picture's level."""
    return vae.likelihood.spectrum.flatten()[1:].mean().item()


def states_in_training(vae, data, monkeypatch):
    """The correlation and the variance at each of 20 steps. The decoder draws more after each."""
    seen = []

    def step(*_):
        seen.append((vae.likelihood.correlation.item(), variance(vae)))
        vae.decoder.bias.data[::2] += 0.05
        return torch.zeros(())

    monkeypatch.setattr(TrainingStep, "__call__", step)
    plan = make_plan(vae, data, steps=20, check_every=5, warm_start=False, fading=0, tuned=False)
    loop.train(vae, data, plan, loop.first_checkpoint(vae, data, plan), id)
    return zip(*seen)


def test_new_networks_learn_under_white_noise_until_their_spectrum_is_blended_in(data, monkeypatch):
    correlations, variances = states_in_training(model(data), data, monkeypatch)
    assert correlations == pytest.approx([0] * 8 + [0.25, 0.5, 0.75] + [1] * 9)
    assert len(set(variances[:5])) == len(set(variances[5:])) == 1
    assert variances[0] != variances[5]


def test_networks_that_go_on_keep_their_spectrum_until_the_end(data, monkeypatch):
    before = variance(vae := blank(data))
    correlations, variances = states_in_training(vae, data, monkeypatch)
    assert (set(correlations), set(variances)) == ({1}, {before})
    assert variance(vae) > 2 * before


def test_the_spectrum_is_that_of_validation_residuals_and_ends_with_a_margin(data):
    vae = blank(data)
    vae.likelihood.correlation.zero_()
    noise.measure_while_white(vae, data)
    white = variance(vae)
    assert white == pytest.approx(0.1**2, rel=0.1)
    vae.likelihood.spectrum.fill_(7)
    noise.finish(vae, data)
    assert variance(vae) == pytest.approx(noise.MARGIN * white, rel=1e-4)
    assert vae.likelihood.correlation == 1


def test_residuals_are_taken_at_the_guides_draws_and_without_what_the_model_draws(data):
    vae, pattern = blank(data), torch.tensor([0.3, -0.3]).repeat(8)
    vae.decoder.bias.data.copy_(pattern)
    shifted = ea.Data(*(x + pattern.view(1, 4, 4) for x in (data.train, data.val, data.test)), pixel_range=(0, 1))
    noise.finish(vae, shifted)
    assert variance(vae) == pytest.approx(noise.MARGIN * 0.1**2, rel=0.1)
    vae.decoder.weight.data[:, 0] = pattern
    for weight in vae.encoder.z_head.parameters():
        weight.data.zero_()  # the guide's mean is 0, and its draws are not
    noise.finish(vae, shifted)
    assert variance(vae) > 1.5 * noise.MARGIN * 0.1**2


def test_a_tables_margin_follows_each_columns_training_values_and_is_off_in_training():
    x = torch.randn(90, 5)
    x[:30, 1] = x[60:70, 2] = torch.nan
    data = ea.Data(*x.split([60, 20, 10]))
    vae = ea.build("vae-normal", data, latents=2)
    plain, counts, weights = vae.likelihood.sigma, torch.tensor([60, 30, 60, 60, 60]), 3
    noise.finish(vae, data)
    expected = plain * ((counts + weights) / (counts - weights)).sqrt()
    torch.testing.assert_close(vae.likelihood.sigma, expected, rtol=1e-3, atol=0)
    noise.start(vae)
    assert vae.likelihood.sigma.equal(plain)
