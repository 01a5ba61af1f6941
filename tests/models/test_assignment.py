"""A part that is assigned gives the model that `build` would have given, or is refused."""

import types

import own_code
import pyro.distributions as dist
import pytest
import torch
from helpers import same_weights
from own_code import UNITS, build
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_eavae as ea

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed form")
DATA = own_code.images()


def seeded(make):
    torch.manual_seed(1)
    return make()


@pytest.mark.parametrize(
    ("name", "make", "options"),
    [
        ("latent_prior", lambda: dist.Normal(0.0, 3.0), {"model": "gamma-laplace"}),
        ("latent_prior", lambda: dist.Laplace(0.0, 3.0), {"encoder": "mean-field"}),
        ("latent_prior", lambda: dist.StudentT(3.0), {"latent_guide": "normal"}),
        ("scale_prior", lambda: dist.Weibull(1.0, 1.5), {"encoder": "mean-field"}),
        ("scale_prior", lambda: dist.Gamma(5.0, 5.0), {"learn_prior": "both"}),
        ("scale_prior", own_code.HierarchicalPrior, {"scales": 2}),
        ("likelihood", own_code.StudentPixels, {}),
        ("likelihood", own_code.StudentPixels, {"network": "conv", "hidden": (2, 2)}),
        ("likelihood", own_code.ParamPixels, {"encoder": "mean-field"}),
        ("decoder", own_code.decoder, {"encoder": "mean-field"}),
    ],
)
def test_it_is_as_through_build_and_loads_as_that(name, make, options):
    built, assigned = build(DATA, **options, **{name: seeded(make)}), build(DATA, **options)
    setattr(assigned, name, seeded(make))
    assert (assigned.architecture, assigned.parts.user_classes) == (built.architecture, built.parts.user_classes)
    assert same_weights(assigned, built)
    assert assigned.parts.are_as_built
    ea.fit(assigned, DATA, steps=2, out="run", detector=False)
    loaded = ea.load("run", into=built if built.parts.has_user_code else None).vae
    assert loaded.reconstruct(DATA.test, refine=False).equal(assigned.reconstruct(DATA.test, refine=False))


@pytest.mark.parametrize(
    ("name", "part", "options", "words"),
    [
        ("scale_prior", dist.Normal(0.0, 1.0), {}, "cannot be the scale prior"),
        ("scale_prior", dist.Gamma(2.0, 1.0), {"model": "vae-normal"}, "has no scale"),
        ("scale_prior", None, {}, "when you build"),
        ("decoder", own_code.decoder(), {}, "mean-field"),
        ("decoder", nn.Identity(), {"encoder": "mean-field"}, "must map z"),
        ("likelihood", "laplace", {}, "when you build"),
        ("encoder", own_code.features(), {}, "when you build"),
        ("guide", AutoNormal(lambda x: None), {}, "model_class"),
        ("x_given", types.MethodType(lambda self, z, s: None, DATA), {}, "model_class"),
    ],
)
def test_what_cannot_be_assigned_is_refused_and_changes_nothing(name, part, options, words):
    vae, untouched = build(DATA, **options), build(DATA, **options)
    with pytest.raises(ea.EavaeError, match=words):
        setattr(vae, name, part)
    assert vae.architecture == untouched.architecture
    assert same_weights(vae, untouched)
    assert vae.parts.are_as_built
    vae.latent_prior = dist.Normal(0.0, 2.0)
    assert vae.architecture.latent_prior.parameters["scale"] == 2


class UnitNoise(nn.Module):
    def forward(self, signal):
        return dist.Normal(signal, 1.0)


def test_a_gain_keeps_the_likelihood_that_its_encoder_was_chosen_for():
    counts = ea.Data(*torch.poisson(torch.full((3, 50, 12), 5.0)))
    vae = ea.build("lognormal-normal", counts, likelihood="poisson")
    built = ea.build("lognormal-normal", counts, likelihood=UnitNoise())
    assert vae.architecture.encoder != built.architecture.encoder
    with pytest.raises(ea.EavaeError, match=r"is a gain.*build\("):
        vae.likelihood = UnitNoise()


def test_a_trained_encoder_is_never_thrown_away():
    trained, loaded = ea.fit(build(DATA), DATA, steps=2, detector=False).vae, build(DATA)
    loaded.load_state_dict(trained.state_dict())
    for vae in (trained, loaded):
        with pytest.raises(ea.EavaeError, match=r"build\(\.\.\., latent_prior="):
            vae.latent_prior = dist.Normal(0.0, 3.0)


def test_filters_that_were_set_survive_an_assignment():
    vae = build(DATA)
    vae.decoder.weight.data.fill_(0.25)
    vae.latent_prior = dist.Normal(0.0, 3.0)
    assert (vae.decoder.weight == 0.25).all()
    assert not vae.parts.are_as_built


def test_a_layer_that_is_replaced_makes_the_part_the_users_own():
    vae = build(DATA, encoder="mean-field")
    vae.encoder.layers[0][1] = nn.Tanh()
    assert list(vae.parts.user_classes) == ["encoder"]


class WidePrior(ea.EAVAE):
    def z_prior(self):
        return dist.Normal(torch.zeros(UNITS), 3.0).to_event(1)


class WidePriorInTheModel(ea.EAVAE):
    def model(self, x, *args, **kwargs):
        with Widen():
            super().model(x, *args, **kwargs)


class Widen(poutine.messenger.Messenger):
    def _pyro_sample(self, message):
        if message["name"] == "z":
            message["fn"] = dist.Normal(torch.zeros(message["fn"].shape()), 3.0).to_event(1)


class LearnsItsNoise(ea.EAVAE):
    def __init__(self, *args):
        super().__init__(*args)
        self.noise = nn.Parameter(torch.tensor(0.7))

    def x_given(self, z, s):
        return dist.Normal(super().x_given(z, s).mean + 0.2, self.noise).to_event(3)


@pytest.mark.parametrize("model_class", [WidePrior, WidePriorInTheModel])
def test_the_prior_is_the_programs(model_class):
    variance = build(DATA, model_class=model_class).queries.prior_of("z").variance
    assert variance.tolist() == pytest.approx([9] * UNITS, rel=0.05)


def test_the_noise_and_the_background_are_the_programs():
    vae = build(DATA, model_class=LearnsItsNoise, likelihood="normal")
    vae.noise.data.fill_(0.3)
    assert vae.queries.noise_level == pytest.approx(0.3)
    assert vae.queries.background.allclose(torch.full((1, *own_code.SHAPE), 0.7))


def test_an_assignment_keeps_the_precision_the_noise_and_the_parts_assigned_before():
    vae = build(DATA, likelihood="normal")
    vae.scale_prior = dist.LogNormal(0.5, 2.0)
    vae.likelihood.log_sigma.data.fill_(-1)
    vae.double().latent_prior = dist.Normal(0.0, 3.0)
    assert {weight.dtype for weight in vae.parameters()} == {torch.float64}
    assert (vae.likelihood.log_sigma, vae.scale_prior.loc) == (-1, 0.5)


@pytest.mark.parametrize("options", [{}, {"sigma": 0.3, "learn_sigma": True}])
def test_an_assigned_likelihood_takes_away_what_build_chose_for_ours(options):
    table = ea.Data(*torch.randn(3, 30, 6))
    vae = ea.build("lognormal-normal", table, **options)
    vae.likelihood = UnitNoise()
    settings = vae.architecture
    assert (settings.likelihood, settings.learn_sigma, settings.learns_named_scale) == ("own", False, False)


def test_an_assigned_part_is_tried_in_the_program_and_taken_back_if_that_fails():
    class NeedsAScale(ea.EAVAE):
        def s_prior(self):
            return dist.HalfNormal(self.scale_prior.scale)

    vae = build(DATA, model_class=NeedsAScale)
    before = vae.queries.fingerprint()
    with pytest.raises(ea.EavaeError, match="failed on a batch"):
        vae.scale_prior = dist.Exponential(1.0)
    assert (vae.queries.fingerprint(), vae.architecture.scale_prior.name) == (before, "LogNormal")
