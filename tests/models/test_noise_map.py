"""The map from standard Normal noise to s and z, on which refinement and HMC work."""

import pyro.distributions as dist
import pytest
import torch
from models.untrained import assert_close, frozen_model_of, overriding
from torch import nn

from pyro_eavae.infer.reparam import Reparameterisation, split_noise
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.models.guides.encoder import Encoding

X = torch.poisson(torch.full((40, 1, 2, 3), 60.0), generator=torch.Generator().manual_seed(0)) / 255
MEAN, SD, PRIOR_SD = torch.tensor([1.0, -2, 0.5]), torch.tensor([0.002, 1.2, 3]), 2.0
NOISE = torch.tensor([1.3, 0.9, -1.6, 2.1])  # of s, and of the three units
S_GUIDE = dist.LogNormal(torch.tensor([0.8]), 0.5)


def family(name, mean, sd):
    return dist.Normal(mean, sd) if name == "normal" else dist.Laplace(mean, sd / 2**0.5)


def mapping(name, **options):
    """For a guide that is sure of the first unit, and knows less of the last than the prior does."""
    options = {"encoder": "mean-field", "latent_prior": family(name, 0.0, PRIOR_SD), "likelihood": "normal"} | options
    vae = frozen_model_of(X, latents=4, **options)
    vae.encoder.forward = lambda *_: Encoding(S_GUIDE, lambda _: family(name, MEAN[None], SD).to_event(1))
    program = VectorisedProgram(vae, vae.queries.observations(X[:1]))

    def latents_and_density(noise):
        with program.one_pass() as particles:
            handler = vae.queries.reparameterisation()(particles, split_noise(noise[None, None], program.latents))
            nodes = particles.guide(handler)
        return torch.cat([nodes[site]["value"].flatten() for site in "sz"]), sum(handler.log_densities.values()).sum()

    return latents_and_density


@pytest.mark.parametrize("name", ["normal", "laplace"])
def test_the_density_is_that_of_the_noise_over_the_maps_volume(name):
    latents_and_density = mapping(name)
    jacobian = torch.autograd.functional.jacobian(lambda noise: latents_and_density(noise)[0], NOISE)
    assert_close(latents_and_density(NOISE)[1], dist.Normal(0, 1).log_prob(NOISE).sum() - jacobian.slogdet()[1])


@pytest.mark.parametrize("name", ["normal", "laplace"])
def test_a_unit_is_made_normal_and_divided_by_s_as_far_as_the_data_determine_it(name):
    (s, *z), _ = mapping(name)(NOISE)
    rise = (0.5 * NOISE[0]).exp()
    as_guided, as_normal = family(name, MEAN, SD).icdf(torch.special.ndtr(NOISE[1:])), MEAN + SD * NOISE[1:]
    removed = 1 - 1.2**2 / PRIOR_SD**2
    partly = (removed * as_normal[1] + (1 - removed) * as_guided[1]) / rise**removed
    assert_close(s, S_GUIDE.loc.exp()[0] * rise)
    assert_close(z, [as_normal[0] / rise, partly, as_guided[2]])


@pytest.mark.parametrize(
    ("name", "options", "divides"),
    [
        ("normal", {"encoder": nn.Flatten()}, True),
        ("normal", {"encoder": "conditional"}, False),
        ("laplace", {"network": "conv"}, False),
        ("laplace", {"likelihood": "poisson-gain"}, False),
        ("laplace", {"decoder": nn.Sequential(nn.Linear(3, 6), nn.Unflatten(1, (1, 2, 3)))}, False),
    ],
)
def test_z_is_divided_by_s_only_where_the_data_fix_their_product_and_the_guide_ignores_that(name, options, divides):
    (_, z, *_), _ = mapping(name, **options)(NOISE)
    assert_close(z, (MEAN + SD * NOISE[1:])[0] / (0.5 * NOISE[0] * divides).exp(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("method", ["x_given", "z_guide"])
def test_a_users_program_and_several_scales_keep_the_guides_own_map(method):
    for options in ({"model_class": overriding(method)}, {"scales": 2}):
        assert frozen_model_of(X, encoder="mean-field", **options).queries.reparameterisation() is Reparameterisation
