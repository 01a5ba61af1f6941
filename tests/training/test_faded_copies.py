"""The faded copies of a batch: what they hold, and what they add to the gradient."""

import math

import pytest
import scipy.stats
import torch
from helpers import random_data

import pyro_eavae as ea
from pyro_eavae.observations import Observations
from pyro_eavae.training.objective import Objective

DATA = random_data((1, 8, 8))


class Watched(ea.EAVAE):
    shown = None

    def model(self, x, *betas, labels=None, **known):
        return super().model(x, *betas, **known)

    def guide(self, x, *betas, labels=None, **known):
        Watched.shown = Observations(x, labels=labels, **known)
        return super().guide(x, *betas, **known)


def model(**options):
    return ea.build("lognormal-normal", DATA, network="dense", encoder="mean-field", hidden=(4,), latents=3, **options)


def copies_of(batch, share=1.0, **options):
    Objective(model(model_class=Watched, **options), batch[:3], share)(batch, torch.ones(4))
    return Watched.shown


def test_each_copy_is_faded_towards_the_background_by_one_log_uniform_factor():
    x = 0.3 + torch.randn(2000, *DATA.shape).sign() * 50
    factors = ((copies_of(Observations(x), sigma=1e-4, background=0.3).values - 0.3) / (x - 0.3)).flatten(1)
    assert (factors.std(1) < 1e-4).all()
    log_factors = factors.mean(1).log()
    assert scipy.stats.kstest(log_factors, scipy.stats.uniform(math.log(0.001), -math.log(0.001)).cdf).statistic < 0.04


def test_half_of_the_copies_get_noise_up_to_the_models_own():
    blanks = Observations(torch.full((2000, *DATA.shape), 0.3))
    sds = (copies_of(blanks, sigma=0.2, background=0.3).values - 0.3).flatten(1).std(1)
    assert (sds < 1e-6).float().mean() == pytest.approx(0.5, abs=0.04)
    assert sds[sds > 1e-6].quantile(torch.tensor([0.25, 0.5, 0.75])) == pytest.approx([0.05, 0.1, 0.15], abs=0.012)


@pytest.mark.parametrize(("share", "count"), [(0.01, 1), (0.25, 3), (0.6, 7), (1, 11)])
def test_a_share_of_the_batch_is_copied_with_its_masks_and_without_its_labels(share, count):
    batch = Observations(DATA.train[:11], DATA.train[:11] > 0.2, labels=torch.arange(11))
    copies = copies_of(batch, share, sigma=0.2)
    assert copies.mask.equal(batch.mask[:count])
    assert copies.labels is None


@pytest.mark.parametrize("way", ["__call__", "stock"])
def test_the_copies_count_by_their_weight_beside_the_real_batch(way):
    vae, batch = model(sigma=0.2), DATA.observations("train", slice(8))

    def gradient(share, weight):
        torch.manual_seed(0)
        results = getattr(Objective(vae, batch, share), way)(batch, torch.tensor([0.6, 1.7, 0.3, weight]))
        return torch.cat([each.flatten() for each in results])

    real, whole = gradient(0, 1), gradient(0.5, 1)
    assert (whole - real).norm() > 0.1
    for weight in (0, 0.4):
        torch.testing.assert_close(gradient(0.5, weight), real.lerp(whole, weight), rtol=1e-4, atol=1e-4)
