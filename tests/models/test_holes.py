"""What the likelihood scores, and what the encoder is shown, where values are missing."""

import pyro.distributions as dist
import pytest
import torch
from models.untrained import assert_close, frozen_model_of, model_of
from pyro import poutine

RANDOM = torch.Generator().manual_seed(0)
IMAGES = 0.3 * torch.rand(40, 2, 3, 4, generator=RANDOM) + torch.tensor([0.1, 0.6]).reshape(2, 1, 1)
SEEN = torch.rand(3, 2, 3, 4, generator=RANDOM) < 0.6
X = IMAGES[:3]


def shown_to_the_encoder(vae, x, mask, **known):
    batches = []
    vae.encoder.register_forward_pre_hook(lambda _, arguments: batches.append(arguments[0]))
    vae.encode(x.where(mask, torch.nan), mask, **known)
    return batches


def test_the_likelihood_scores_the_seen_values_alone_and_nan_spoils_no_gradient():
    vae = model_of(IMAGES, sigma=0.3)
    trace = poutine.trace(vae.model).get_trace(X.where(SEEN, torch.nan), mask=SEEN)
    trace.compute_log_prob()
    mean = vae.x_given(trace.nodes["z"]["value"], trace.nodes["s"]["value"]).mean
    assert_close(trace.nodes["x"]["log_prob"], (dist.Normal(mean, 0.3).log_prob(X) * SEEN).sum((1, 2, 3)))
    assert trace.nodes["x"]["value"].equal(X.where(SEEN, 0.5))
    assert torch.autograd.grad(trace.log_prob_sum(), vae.decoder.weight)[0].isfinite().all()


def test_an_encoder_that_trained_on_holes_is_shown_them_filled_as_they_were_then():
    counts = torch.poisson(torch.linspace(20, 90, 6).expand(40, 6))
    vae = frozen_model_of(counts.masked_fill(torch.eye(40, 6).bool(), torch.nan), likelihood="poisson")
    x, seen = 3 * counts[:2], (torch.arange(6) % 3 > 0).expand(2, 6)
    (batch,) = shown_to_the_encoder(vae, x, seen)
    assert batch.mask is None
    assert_close(batch.values, vae.likelihood.filled(x, seen))


@pytest.mark.parametrize("model", ["lognormal-normal", "vae-normal"])
def test_any_other_encoder_is_shown_each_round_the_reconstruction_of_the_round_before(model):
    classes = torch.arange(40) % 3
    vae = frozen_model_of(IMAGES, model, classes, sigma=0.3, encoder="mean-field")
    *rounds, last = shown_to_the_encoder(vae, X, SEEN, covariates=classes[:3])
    for before, after in ((rounds[0], rounds[1]), (rounds[-1], last)):
        drawn = vae.reconstruct(before.values, covariates=classes[:3], refine=False)
        assert_close(after.values, X.where(SEEN, drawn))
    assert last.mask.equal(SEEN)


def test_the_holes_of_a_picture_start_at_each_channels_seen_level_or_else_at_the_background():
    seen = SEEN.clone()
    seen[2, 1] = False
    first, *_ = shown_to_the_encoder(frozen_model_of(IMAGES, sigma=0.3, encoder="mean-field"), X, seen)
    levels = X.where(seen, torch.nan).nanmean((2, 3), keepdim=True).nan_to_num(0.5)
    assert_close(first.values, X.where(seen, levels))


def test_under_structured_noise_a_brighter_picture_has_its_holes_filled_as_much_brighter():
    usual, brighter = (
        shown_to_the_encoder(frozen_model_of(IMAGES, encoder="mean-field"), X + rise, SEEN)[-1].values
        for rise in (0, 0.3)
    )
    assert_close(brighter - usual, 0.3, atol=1e-3)
