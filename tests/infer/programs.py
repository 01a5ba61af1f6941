"""A plain Pyro program that is no EAVAE, with a posterior in closed form. Subclasses change one thing each."""

import pyro
import pyro.distributions as dist
import torch
from torch import nn

from pyro_eavae.infer.reparam import Reparameterisation
from pyro_eavae.observations import Observations

WEIGHT = torch.tensor([[1.0, 0.8], [0.9, 1.0], [0.5, -0.3], [-0.2, 0.6], [1.2, 0.7]])
SIGMA = 0.5
X = torch.randn(7, 5, generator=torch.Generator().manual_seed(1))
COVARIANCE = torch.linalg.inv(torch.eye(2) + WEIGHT.T @ WEIGHT / SIGMA**2)
SD = COVARIANCE.diagonal().sqrt()
MARGINAL = dist.MultivariateNormal(torch.zeros(5), WEIGHT @ WEIGHT.T + SIGMA**2 * torch.eye(5))


def true_mean(x):
    return x @ WEIGHT @ COVARIANCE / SIGMA**2


def exact(mean):
    return dist.MultivariateNormal(mean, COVARIANCE)


class FactorModel(nn.Module):
    """`z_guide` makes the guide from the exact posterior mean."""

    has_builtin_sites, guide_is_accurate, measure, dimension_names, columns = False, False, "density", {}, ()
    queries = property(lambda self: self)

    def __init__(self, z_guide=exact):
        super().__init__()
        self.weight, self.z_guide = nn.Parameter(WEIGHT.clone()), z_guide

    def model(self, x, mask=None, covariates=None):
        with pyro.plate("data", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            likelihood = self.likelihood(z, x, covariates)
            likelihood = likelihood if mask is None else likelihood.mask(mask)
            pyro.sample("x", likelihood.to_event(1), obs=x.nan_to_num())

    def likelihood(self, z, x, covariates):
        return dist.Normal(z @ self.weight.T, SIGMA)

    def guide(self, x, mask=None, covariates=None):
        with pyro.plate("data", len(x)):
            pyro.sample("z", self.z_guide(true_mean(x.nan_to_num())))
            self.more_guides(x)

    def more_guides(self, x):
        pass

    def observations(self, x, mask=None, covariates=None):
        return Observations(x, None if mask is None else mask.expand_as(x), covariates)

    def blank_observations(self, count):
        return Observations(torch.zeros(count, 5))

    def fingerprint(self):
        return 0

    def check_values(self, batch):
        pass

    def guide_moments(self, batch):
        return {}

    def reparameterisation(self):
        return Reparameterisation


def with_spare_units(loc, scale):
    """A model with standard Normal latents that x ignores, and whose guide is Normal(loc, scale)."""

    class WithSpareUnits(FactorModel):
        def likelihood(self, z, x, covariates):
            pyro.sample("spare", dist.Normal(torch.zeros_like(loc), 1.0).to_event(1))
            return super().likelihood(z, x, covariates)

        def more_guides(self, x):
            pyro.sample("spare", dist.Normal(loc, scale).to_event(1))

    return WithSpareUnits


class MoreSites(FactorModel):
    """An offset z2 of all five values, and deterministic sites as users write them."""

    def likelihood(self, z, x, covariates):
        z2 = pyro.sample("z2", dist.Normal(0.0, 1.0))
        pyro.deterministic("total", z.sum(-1) + z2)
        return dist.Normal(z @ self.weight.T + z2[..., None], SIGMA)

    def more_guides(self, x):
        pyro.sample("z2", dist.Normal(x.mean(1), 0.3))


class Labelled(FactorModel):
    """The covariate is observed too, as a noisy reading of the first unit."""

    def likelihood(self, z, x, covariates):
        pyro.sample("y", dist.Normal(z[..., 0], 0.1), obs=covariates[:, 0])
        return super().likelihood(z, x, covariates)

    def blank_observations(self, count):
        return Observations(torch.zeros(count, 5), covariates=torch.zeros(count, 1))


class Shifted(FactorModel):
    """A discrete site that the guide leaves to enumeration."""

    def likelihood(self, z, x, covariates):
        is_shifted = pyro.sample("is_shifted", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        return dist.Normal(z @ self.weight.T + is_shifted[..., None], SIGMA)
