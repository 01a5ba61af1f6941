"""Guides as maps from standard Normal noise, and the fixed points that stand in for draws of it."""

import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from infer.programs import FactorModel, X
from pyro.distributions import transforms

from pyro_eavae.infer.reparam import Reparameterisation, even_levels, normal_points, uncorrelated_points
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations

NOISE = torch.tensor([-7.0, -4.0, -1.3, 0.4, 2.0, 6.0]).double()
INNER = slice(1, -1)


class OneSite(FactorModel):
    def __init__(self, guide, prior):
        super().__init__()
        self.of_guide, self.of_model = guide, guide if prior is None else prior

    def model(self, x):
        with pyro.plate("data", len(x)):
            pyro.sample("u", self.of_model)

    def guide(self, x):
        with pyro.plate("data", len(x)):
            pyro.sample("u", self.of_guide)


def mapped(guide, noise=NOISE, exact=False, prior=None):
    """The values and log densities for each row of the noise, or the medians if it is None."""
    batch = Observations(X[:1].expand(2 if noise is None else len(noise), -1))
    with VectorisedProgram(OneSite(guide, prior).double(), batch).one_pass() as particles:
        handler = Reparameterisation(particles, {} if noise is None else {"u": noise[None]}, exact)
        return particles.guide(handler)["u"]["value"], handler.log_densities.get("u")


def double(*values):
    return torch.tensor(values).double()


def flow():
    steps = [transforms.AffineTransform(0.5, 3.0), transforms.ExpTransform()]
    return dist.TransformedDistribution(dist.Normal(*double(0, 0.2)), steps)


def assert_follows_the_change_of_variables(guide, **options):
    noise = NOISE.clone().requires_grad_()
    value, log_density = mapped(guide, noise, **options)
    (slope,) = torch.autograd.grad(value.sum(), noise)
    torch.testing.assert_close(log_density, dist.Normal(0, 1).log_prob(noise) - slope.log(), atol=1e-4, rtol=0)
    return value.detach()


@pytest.mark.parametrize(
    ("guide", "reference"),
    [
        (dist.Normal(*double(1.5, 0.3)), scipy.stats.norm(1.5, 0.3)),
        (dist.Laplace(*double(1.5, 0.3)), scipy.stats.laplace(1.5, 0.3)),
        (dist.Gamma(*double(3, 0.25)), scipy.stats.gamma(3, scale=4)),
        (dist.LogNormal(*double(0, 0.6)), scipy.stats.lognorm(0.6)),
        (flow(), scipy.stats.lognorm(0.6, scale=double(0.5).exp())),
    ],
    ids=["normal", "laplace", "gamma", "lognormal", "flow"],
)
def test_noise_is_mapped_to_its_quantile_and_goes_on_rising_beyond_the_last(guide, reference):
    value = assert_follows_the_change_of_variables(guide, exact=True)
    assert value[INNER] == pytest.approx(reference.ppf(scipy.stats.norm.cdf(NOISE[INNER])), rel=1e-5)
    assert value.diff().min() > 0
    assert mapped(guide, None, exact=True)[0] == pytest.approx(reference.ppf([0.5, 0.5]), rel=1e-5)


def test_the_map_has_no_step_in_its_density_at_the_last_quantile():
    noise = torch.linspace(3, 8, 501).double()
    for side in (noise, -noise):
        assert mapped(dist.Gamma(*double(3, 0.25)), side)[1].diff().abs().max() < 0.15


def test_a_guide_without_quantiles_is_taken_as_the_normal_with_its_moments():
    student, beta = dist.StudentT(*double(5, 1.5, 0.3)), dist.Beta(*double(300, 900))
    torch.testing.assert_close(assert_follows_the_change_of_variables(student), 1.5 + student.stddev * NOISE)
    assert_follows_the_change_of_variables(beta)
    low, middle, high = mapped(beta, double(-1, 0, 1))[0]
    torch.testing.assert_close((middle, (high - low) / 2), (beta.mean, beta.stddev), rtol=1e-3, atol=0)
    assert mapped(student, exact=True)[1] is None


def test_as_coordinates_a_flow_is_the_normal_through_its_median_and_its_sd():
    guide = dist.TransformedDistribution(dist.Normal(*double(1, 0.2)), [transforms.AffineTransform(0.5, -3.0)])
    torch.testing.assert_close(assert_follows_the_change_of_variables(guide), -2.5 + 0.6 * NOISE)


def test_a_point_mass_is_widened_within_the_support_of_the_model():
    point, prior = dist.Delta(torch.tensor(0.02).double()), dist.Gamma(*double(2, 1))
    value = assert_follows_the_change_of_variables(point, prior=prior)
    assert value.min() > 0
    assert mapped(point, double(0), prior=prior)[0].item() == pytest.approx(0.02)


def test_a_simplex_takes_one_number_of_noise_fewer():
    guide = dist.Dirichlet(double(2, 3, 5))
    value, log_density = mapped(guide, torch.zeros(4, 2).double())
    torch.testing.assert_close(value, guide.mean.expand(4, 3))
    assert log_density.shape == (4,)


def test_a_discrete_site_takes_each_value_for_its_share_of_the_noise():
    value, _ = mapped(dist.Categorical(double(0.2, 0.5, 0.3)), normal_points(100, 1)[:, 0].sort().values)
    assert value.tolist() == [0] * 20 + [1] * 50 + [2] * 30


def test_even_levels_are_evenly_spaced_in_mirrored_pairs_and_fill_the_cube():
    levels = torch.from_numpy(even_levels(200, 3))
    torch.testing.assert_close(
        levels.sort(0).values, ((torch.arange(200.0) + 0.5) / 200).double()[:, None].expand(-1, 3)
    )
    torch.testing.assert_close(levels[:100], 1 - levels[100:])
    assert levels.T.corrcoef() == pytest.approx(torch.eye(3), abs=0.5)


@pytest.mark.parametrize(("count", "size"), [(64, 3), (8, 20)])
def test_uncorrelated_points_have_exactly_the_moments_of_a_standard_normal(count, size):
    points = uncorrelated_points(count, size)
    assert len(points) >= count
    assert points.mean(0).abs().max() < 1e-5
    assert points.T.cov(correction=0) == pytest.approx(torch.eye(size), abs=1e-5)
