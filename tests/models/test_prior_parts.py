"""A prior as a module: fixed, learned, or a user's own with latents of its own."""

import math

import own_code
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from models.untrained import assert_close
from pyro import poutine
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyro_eavae as ea
from pyro_eavae.models.prior_parts import GaussianApproximation, as_part
from pyro_eavae.models.priors import PriorSpec, is_named

VALUES = torch.tensor([0.2, 1.0, 3.5])


@pytest.mark.parametrize("shape", [(), (3,)])
def test_the_softplus_of_a_laplace_has_the_density_of_that_change_of_variables(shape):
    u = VALUES.expm1().log()
    expected = scipy.stats.laplace(0.4, 1.7).logpdf(u) - u.sigmoid().log().numpy()
    assert_close(ea.SoftplusLaplace(0.4, 1.7).expand(shape).log_prob(VALUES), expected)


@pytest.mark.parametrize("prior", [dist.Gamma(3.0, 0.5), dist.Normal(VALUES, 2.0), own_code.mixture(1.5)], ids=str)
def test_a_learned_prior_starts_as_it_was_given_and_stays_valid_wherever_its_weights_go(prior):
    part = as_part(prior, learn=True)
    assert_close(part().log_prob(VALUES), prior.log_prob(VALUES))
    assert len(part.learned()) == len(part.hyperparameters()) == (3 if hasattr(prior, "component_distribution") else 2)
    for weight in part.parameters():
        weight.data.fill_(-2)
    assert part().log_prob(VALUES).isfinite().all()


def test_a_users_parameter_is_learned_in_its_own_units_and_mirrored_at_its_bound():
    location, scale = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(2.0))
    part = as_part(dist.StudentT(torch.tensor([3.0, 4]), location, scale))
    assert list(map(id, part.parameters())) == [id(location), id(scale)]
    location.data.fill_(-0.7), scale.data.fill_(-0.3)
    assert_close(part().log_prob(VALUES[:2]), scipy.stats.t([3, 4], -0.7, 0.3).logpdf(VALUES[:2]))
    scale.data.zero_()
    assert (part().scale > 0).all()
    assert part.double()().df.dtype == torch.float64


class Doubles(dist.Normal):
    def __init__(self, loc, scale):
        super().__init__(loc, 2 * scale)


class Standard(dist.Normal):
    def __init__(self):
        super().__init__(0.0, 1.0)


@pytest.mark.parametrize(("prior", "words"), [(Doubles(0.0, 1.0), "made again"), (Standard(), "no parameters")])
def test_a_prior_that_its_parameters_do_not_give_cannot_be_learned(prior, words):
    with pytest.raises(ea.EavaeError, match=words):
        as_part(prior, learn=True)


@pytest.mark.parametrize("learn", [False, True])
def test_a_prior_shares_no_tensor_with_the_one_that_was_given(learn):
    given = dist.Normal(torch.tensor(1.0), 2.0)
    part = as_part(given, learn)
    given.loc.add_(5)
    assert part().loc == 1


@pytest.mark.parametrize("learn", [False, True])
def test_the_normal_that_stands_in_for_a_prior_has_its_moments_and_learns_if_it_does(learn):
    normal = GaussianApproximation(as_part(dist.Laplace(-VALUES, VALUES), learn))
    assert_close(normal.centre, -VALUES)
    assert_close(normal.log_variance.exp(), 2 * VALUES**2)
    assert len(list(normal.parameters())) == 2 * learn


class Hierarchical(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.network = nn.Parameter(torch.tensor(0.5)), nn.Linear(1, 1)

    def forward(self):
        centre = pyro.sample("centre", dist.Normal(VALUES, 0.01).to_event(1))
        with pyro.plate("units", 3):
            spread = pyro.sample("spread", dist.LogNormal(math.log(4), 0.01))
        return dist.Normal(centre + self.shift, spread)


def test_the_latents_of_a_prior_start_at_their_medians():
    prior = as_part(Hierarchical()).at_medians()
    assert_close(prior.loc, VALUES + 0.5, atol=0.01)
    assert_close(prior.scale, 4, rtol=0.01)


def test_each_latent_of_a_prior_has_a_normal_guide_in_unconstrained_space_and_keeps_its_plate():
    part = as_part(Hierarchical())
    for location, log_sd in zip(part.locations, part.log_sds):
        assert 0.01 < log_sd.exp().mean() < 1
        location.data.fill_(0.7), log_sd.data.fill_(math.log(0.4))
    nodes = poutine.trace(part.guide).get_trace().nodes
    assert_close(nodes["centre"]["fn"].log_prob(VALUES), scipy.stats.norm(0.7, 0.4).logpdf(VALUES).sum())
    assert_close(nodes["spread"]["fn"].log_prob(VALUES), scipy.stats.lognorm(0.4, scale=math.exp(0.7)).logpdf(VALUES))
    assert nodes["centre"]["fn"].batch_shape == ()
    assert [(frame.name, frame.size) for frame in nodes["spread"]["cond_indep_stack"]] == [("units", 3)]


def test_the_weights_of_a_network_inside_a_prior_are_not_hyperparameters():
    module = Hierarchical()
    part = as_part(module)
    assert set(part.hyperparameters()) == set(part.parameters()) - set(module.network.parameters())


def test_the_distribution_of_a_pyro_sample_follows_the_models_precision():
    module = PyroModule()
    module.rate, module.forward = PyroSample(dist.LogNormal(0.0, 0.3)), lambda: dist.Exponential(module.rate)
    assert as_part(module).double()().rate.dtype == torch.float64


def test_an_enumerated_component_gives_a_mixture_of_whole_vectors():
    class Clustered(nn.Module):
        def forward(self):
            k = pyro.sample("k", dist.Bernoulli(0.2), infer={"enumerate": "parallel"})
            return dist.Normal(k[..., None] * VALUES, 1.0)

    at_zero, at_values = (dist.Normal(centre, 1.0).log_prob(VALUES / 2).sum().exp() for centre in (0.0, VALUES))
    assert_close(as_part(Clustered()).of_event(3).log_prob(VALUES / 2), (0.8 * at_zero + 0.2 * at_values).log())


@pytest.mark.filterwarnings("ignore:.*no closed form")
def test_the_latents_of_a_prior_count_once_in_an_epoch_on_both_sides_whatever_the_betas():
    data = own_code.images()
    vae = own_code.build(data, scale_prior=own_code.HierarchicalPrior())
    for side in (vae.model, vae.guide):
        for count, share in ((20, 1 / 4), (100, 1)):  # of 80 training images
            nodes = poutine.trace(side).get_trace(torch.rand(count, *own_code.SHAPE), 3.0, 5.0).nodes
            assert [nodes[site]["scale"] for site in ("spread", "z", "s")] == [share, 3, 5]


@pytest.mark.parametrize(
    ("prior", "is_own"),
    [
        (dist.Gamma(0.1, 3.0), False),
        (ea.SoftplusLaplace(0.1, 3.0), False),
        (dist.Normal(VALUES, 1.0), True),
        (dist.Gamma(nn.Parameter(torch.tensor(2.0)), 1.0), True),
        (type("Gamma", (dist.Gamma,), {})(0.1, 3.0), True),
    ],
)
def test_a_prior_is_the_users_own_unless_its_name_and_numbers_define_it(prior, is_own):
    spec = PriorSpec.of(prior)
    assert spec.own == is_own
    assert not is_named(spec)
    if not is_own:
        assert list(spec.parameters.values()) == [0.1, 3]
        assert spec.create().log_prob(VALUES).equal(prior.log_prob(VALUES))


@pytest.mark.parametrize("prior", [dist.LogNormal(0.0, 1.0), dist.Laplace(0.0, 0.5**0.5)])
def test_the_priors_of_the_models_names_are_known_by_their_numbers(prior):
    assert is_named(PriorSpec.of(prior))
