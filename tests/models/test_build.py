"""What `build` chooses, what it passes on, and what it refuses."""

import own_code
import pyro.distributions as dist
import pytest
import torch
from helpers import same_weights
from models.untrained import assert_close, data_of, frozen_model_of, model_of
from torch import nn

import pyro_eavae as ea

RANDOM = torch.Generator().manual_seed(0)
IMAGES = torch.rand(40, *own_code.SHAPE, generator=RANDOM)
VECTORS = torch.randn(40, 4, generator=RANDOM) * torch.tensor([1, 20, 50, 300]) + 1000
COUNTS = torch.poisson(torch.full((40, 4), 30.0), generator=RANDOM)
DATA = {
    "images": data_of(IMAGES),
    "photons": data_of((255 * IMAGES).round() / 255),
    "patches": data_of(IMAGES - 0.5, like="patches"),
    "vectors": data_of(VECTORS),
    "counts": data_of(COUNTS),
}


def build(kind, model="lognormal-normal", **options):
    return ea.build(model, DATA[kind], **{"latents": 4, "hidden": (2, 2)} | options)


@pytest.mark.parametrize(
    ("kind", "options", "is_learned"),
    [
        ("images", {"likelihood": "normal"}, True),
        ("images", {"learn_sigma": True}, True),
        ("images", {"learn_sigma": False}, False),
        ("images", {"background": 0.0}, True),
        ("images", {"sigma": 0.25}, False),
        ("images", {"sigma": 0.25, "learn_sigma": True}, True),
        ("patches", {}, False),
        ("patches", {"sigma": 0.25}, False),
        ("patches", {"learn_sigma": True}, True),
        ("vectors", {"likelihood": "normal"}, True),
        ("vectors", {"learn_sigma": False}, False),
        ("vectors", {"sigma": 0.25, "learn_sigma": False}, False),
    ],
)
def test_sigma_is_learned_only_if_nobody_gives_it_unless_the_user_says(kind, options, is_learned):
    vae = build(kind, **options)
    assert (vae.architecture.likelihood, vae.architecture.learn_sigma) == ("normal", is_learned)
    assert vae.likelihood.sigma.requires_grad == is_learned
    assert vae.queries.noise_level == pytest.approx(options.get("sigma", vae.architecture.sigma))


def test_an_unknown_sigma_of_vectors_starts_at_one_share_of_their_root_mean_variance():
    spread = VECTORS.var(0, correction=0).mean().sqrt()
    even = spread * (VECTORS - VECTORS.mean(0)) / VECTORS.std(0, correction=0)
    sigmas = [model_of(x, learn_sigma=False).architecture.sigma for x in (VECTORS, even, even / 1000)]
    assert sigmas == pytest.approx([sigmas[0], sigmas[0], sigmas[0] / 1000])
    assert 0.1 * spread < sigmas[0] < spread


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("images", {}, {"likelihood": "structured", "is_smooth": True, "reads_contrast": True, "network": "conv"}),
        ("images", {"likelihood": "normal"}, {"is_smooth": False, "background": 0.5}),
        ("images", {"background": 0.0}, {"background": 0}),
        ("images", {"reads_contrast": False}, {"reads_contrast": False}),
        ("images", {"scale_branch": True, "hidden": (3, 5)}, {"scale_branch": True, "hidden": (3, 5)}),
        ("images", {"network": "dense"}, {"encoder": "conditional", "reads_contrast": False}),
        ("images", {"network": "dense", "decoder": own_code.decoder()}, {"encoder": "mean-field", "own_decoder": True}),
        ("images", {"encoder": own_code.features()}, {"encoder": "own", "reads_contrast": True}),
        ("images", {"model": "vae-normal"}, {"reads_contrast": False, "scale_prior": None, "scale_guide": None}),
        ("images", {"model": "Softplus-Laplace-Normal"}, {"model": "softlaplace-normal", "scale_guide": "softlaplace"}),
        ("images", {"model": "vae-normal", "twin_of": "gamma-normal"}, {"twin_of": "gamma-normal"}),
        ("photons", {"network": "dense", "likelihood": "poisson"}, {"encoder": "conditional"}),
        ("photons", {"network": "dense", "likelihood": "poisson-gain"}, {"encoder": "mean-field"}),
        ("patches", {"encoder": "mean-field"}, {"reads_contrast": False, "background": 0}),
        ("patches", {"encoder": "mean-field", "reads_contrast": True}, {"reads_contrast": True}),
        ("patches", {"likelihood": own_code.StudentPixels()}, {"likelihood": "own", "learn_sigma": False}),
        ("vectors", {}, {"likelihood": "structured", "is_smooth": False, "background": None, "has_missing": False}),
        ("vectors", {"background": 0.0}, {"likelihood": "structured"}),
        ("counts", {"likelihood": "poisson"}, {"encoder": "mean-field", "reads_contrast": True}),
    ],
)
def test_the_settings_are_those_that_the_docstring_promises(kind, options, expected):
    settings = build(kind, **options).architecture
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("kind", "options", "learned"),
    [
        ("vectors", {}, "s"),
        ("vectors", {"learn_prior": "z"}, "sz"),
        ("vectors", {"encoder": "mean-field"}, ""),
        ("vectors", {"likelihood": "normal"}, ""),
        ("vectors", {"scales": 2}, ""),
        ("vectors", {"scale_prior": dist.LogNormal(0.0, 1.0)}, ""),
        ("vectors", {"scale_prior": dist.LogNormal(0.0, 1.0), "learn_prior": "s"}, "s"),
        ("counts", {"likelihood": "negative-binomial"}, "s"),
        ("counts", {"likelihood": "poisson"}, ""),
        ("photons", {"likelihood": "negative-binomial"}, ""),
        ("images", {"network": "dense"}, ""),
        ("patches", {"learn_prior": "z"}, "z"),
        ("patches", {"learn_prior": "both"}, "sz"),
    ],
)
def test_which_priors_are_learned(kind, options, learned):
    assert "".join(site for site, prior in build(kind, **options).parts.priors.items() if prior.learned()) == learned


@pytest.mark.filterwarnings("ignore:.*no closed form")
@pytest.mark.parametrize(
    ("options", "guides"),
    [
        ({}, ("gamma", "tilted-laplace")),
        ({"encoder": "mean-field"}, ("gamma", "laplace")),
        ({"latent_guide": "laplace", "scale_guide": "lognormal"}, ("lognormal", "laplace")),
        ({"scale_prior": dist.LogNormal(0.0, 2.0), "latent_prior": dist.Normal(0.0, 2.0)}, ("lognormal", "normal")),
        ({"scale_prior": dist.LogNormal(0.0, 2.0), "scale_guide": "gamma"}, ("gamma", "tilted-laplace")),
        ({"learn_prior": "z"}, ("gamma", "tilted-laplace")),
    ],
)
def test_the_guides_suit_the_priors_unless_they_are_chosen(options, guides):
    settings = build("patches", "gamma-laplace", **options).architecture
    assert (settings.scale_guide, settings.latent_guide) == guides


@pytest.mark.parametrize(("options", "kind"), [({}, nn.SiLU), ({"likelihood": "normal"}, nn.ReLU)])
def test_only_the_structured_likelihood_gets_a_smooth_decoder(options, kind):
    assert {type(layer) for layer in build("images", **options).decoder.modules()} & {nn.SiLU, nn.ReLU} == {kind}


def test_a_users_encoder_gets_no_branch_from_the_preset():
    data = data_of(IMAGES, like="cmnist")
    ours, theirs = (ea.build("lognormal-normal", data, encoder=each) for each in (None, own_code.features()))
    assert (ours.architecture.scale_branch, theirs.architecture.scale_branch) == (True, False)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("images", {"twin_of": "gamma-normal"}, "cannot be the twin"),
        ("images", {"model": "vae-normal", "twin_of": "vae-normal"}, "cannot be the twin"),
        ("images", {"model": "vae-normal", "twin_of": "gamma-laplace"}, "cannot be the twin"),
        ("images", {"model": "gamma-cauchy"}, "Unknown model"),
        ("images", {"seed": -1}, "seed"),
        ("images", {"seed": 2**32}, "seed"),
        ("images", {"model_class": nn.Linear}, "subclass of EAVAE"),
        ("images", {"model_class": "EAVAE"}, "subclass of EAVAE"),
        ("images", {"likelihood": "structured", "background": 0.0}, "its own background"),
        ("images", {"likelihood": "bernoulli", "background": 0.1}, "its own background"),
        ("vectors", {"likelihood": "structured", "learn_sigma": False}, "no σ"),
        ("images", {"likelihood": "bernoulli", "sigma": 0.1}, "no σ"),
        ("images", {"likelihood": "bernoulli", "learn_sigma": True}, "no σ"),
        ("images", {"likelihood": own_code.StudentPixels(), "sigma": 0.1}, "no σ"),
        ("images", {"likelihood": "cauchy"}, "Unknown likelihood"),
        ("images", {"sigma": 0.0}, "sigma"),
        ("patches", {"sigma": 0.0}, "sigma"),
        ("images", {"latents": 1}, "needs at least 2"),
        ("images", {"latents": 4097}, "the limit for data"),
        ("images", {"model": "vae-normal", "reads_contrast": True}, "one scale"),
        ("images", {"model": "vae-normal", "learn_prior": "s"}, "has no scale"),
        ("images", {"model": "vae-normal", "scale_guide": "gamma"}, "has no scale"),
        ("images", {"scale_guide": "beta"}, "Unknown scale guide"),
        ("images", {"latent_guide": "beta"}, "Unknown latent guide"),
        ("images", {"model": "gamma-laplace", "latent_guide": "tilted-laplace"}, "the conditional encoder"),
        ("images", {"encoder": "conditional"}, "needs a linear decoder"),
        ("patches", {"latent_guide": "tilted-laplace"}, "needs a Laplace prior"),
        ("patches", {"reads_contrast": True}, "needs a mean-field encoder"),
        ("patches", {"encoder": "wiener", "latent_prior": dist.Normal(torch.tensor([0, 0, 1.0]), 1)}, "centred on 0"),
        ("counts", {"likelihood": "poisson", "encoder": "conditional"}, "s as a contrast"),
    ],
)
def test_choices_that_do_not_go_together_are_refused(kind, options, words):
    with pytest.raises(ea.EavaeError, match=words):
        build(kind, **options)


def test_large_pixels_need_a_sigma_or_a_likelihood_of_counts():
    def scaled(top, **options):
        return ea.build("lognormal-normal", data_of((top * IMAGES).round(), pixel_range=(0, top)), **options)

    with pytest.raises(ea.EavaeError, match="up to 100"):
        scaled(100, likelihood="laplace")
    for top, options in ((100, {"sigma": 5.0}), (100, {"likelihood": "poisson"}), (15, {})):
        scaled(top, hidden=(2,), **options)


class WithALayer(ea.EAVAE):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layer = nn.Linear(2, 2)


def test_the_seed_fixes_every_first_weight_and_leaves_the_callers_generator_alone():
    first, state = build("patches", seed=7, model_class=WithALayer), torch.get_rng_state()
    other = build("patches", seed=2**32 - 1, model_class=WithALayer)
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(1)
    assert same_weights(build("patches", seed=7, model_class=WithALayer), first)
    assert not first.decoder.weight.equal(other.decoder.weight)
    assert not first.layer.weight.equal(other.layer.weight)


@pytest.mark.parametrize("shape", [(3,), (1, 2, 2)])
def test_a_table_and_any_data_with_covariates_start_from_all_of_a_few_hundred_rows(shape):
    x, numbers = torch.rand(701, *shape), None if len(shape) == 1 else torch.randn(701, 1)
    vae = frozen_model_of(x, covariates=numbers)
    if numbers is None:
        assert vae.likelihood.offset.equal(x.median(0).values)
    else:
        assert_close(vae.regression.mean, numbers.mean())


def test_holes_in_the_training_data_leave_each_columns_median_and_spread_as_its_seen_values_have_them():
    seen = 50 + 10 * torch.randn(21, 4)
    holed = torch.full((63, 4), torch.nan)
    for column in range(4):
        holed[torch.randperm(63)[:21], column] = seen[:, column]
    whole, with_holes = (frozen_model_of(x) for x in (seen, holed))
    assert with_holes.architecture.has_missing
    assert_close(with_holes.likelihood.offset, whole.likelihood.offset)
    assert_close(with_holes.likelihood.unit, whole.likelihood.unit)


def test_a_column_that_the_sample_misses_is_read_from_the_whole_training_split(monkeypatch):
    monkeypatch.setattr("pyro_eavae.batching.VALUES_AT_ONCE", 1)
    x = torch.randn(511, 3)  # the sample has every second row
    x[:, 1], x[1::2, 1] = torch.nan, 70 + torch.rand(255)
    assert 70 < model_of(x).likelihood.offset[1] < 71


@pytest.mark.parametrize(("rows", "covariates", "fewest"), [(60, 0, 9), (60, 2, 15), (13, 0, 7)])
def test_a_column_needs_three_values_for_each_weight_or_to_be_half_full(rows, covariates, fewest):
    x, numbers = torch.randn(rows, 4), torch.randn(rows, covariates) if covariates else None
    x[fewest:, 1] = torch.nan
    model_of(x, covariates=numbers)
    x[fewest - 1, 1] = torch.nan
    with pytest.raises(ea.EavaeError, match=f"needs {fewest} values"):
        model_of(x, covariates=numbers)
