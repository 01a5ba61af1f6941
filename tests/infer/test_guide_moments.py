"""What is read from a guide without refining it: its marginal moments, and the error of its intervals."""

import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from helpers import random_data
from infer.programs import COVARIANCE, FactorModel, X, with_spare_units

import pyro_eavae as ea
from pyro_eavae.infer.guide_check import check_guide, needs_refining
from pyro_eavae.infer.posterior import posterior
from pyro_eavae.models.guides.encoder import Encoding, marginal_moments
from pyro_eavae.observations import Observations

LOCATIONS = torch.tensor([[0.5, -0.2], [1.2, 0.3], [-1.0, 0.0]])


@pytest.mark.parametrize(
    ("s", "tolerance"),
    [
        (dist.LogNormal(LOCATIONS[:, 0], 0.5), 2e-3),
        (dist.Gamma(3.0, LOCATIONS[:, 0].exp()), 2e-3),
        (dist.LogNormal(LOCATIONS, 0.3).to_event(1), 0.03),
    ],
    ids=["lognormal", "gamma", "two scales"],
)
def test_the_scale_is_integrated_out_by_the_law_of_total_variance(s, tolerance):
    def z(scale):
        return dist.Normal(1 + 2 * scale.reshape(len(scale), 3, -1), 0.7).to_event(1)

    found = marginal_moments(Encoding(s, z), torch.zeros(()))
    mean, variance = s.mean.reshape(3, -1), s.variance.reshape(3, -1)
    torch.testing.assert_close(found["s"], (s.mean, s.stddev))
    torch.testing.assert_close(found["z"], (1 + 2 * mean, (4 * variance + 0.7**2).sqrt()), rtol=tolerance, atol=0)


def test_a_site_that_depends_on_an_earlier_one_has_the_spread_of_both():
    class Chained(FactorModel):
        def likelihood(self, z, x, covariates):
            pyro.sample("later", dist.Normal(0.0, 1.0))
            return super().likelihood(z, x, covariates)

        def guide(self, x):
            with pyro.plate("data", len(x)):
                z = pyro.sample("z", dist.Normal(x[:, :2], 0.3).to_event(1))
                pyro.sample("later", dist.Normal(4 * z[..., 0], 0.5))

    found = posterior(Chained(), Observations(X), refine=False).moments()["later"]
    torch.testing.assert_close(found, (4 * X[:, 0], torch.full((7,), 1.3)), rtol=0.01, atol=1e-4)


def test_a_standalone_encoder_takes_covariates_and_trains_only_what_it_reads():
    known = dict(zip(("train", "val", "test"), (torch.arange(size) % 3 for size in (40, 21, 20))))
    plain = random_data()
    data = ea.Data(plain.train, plain.val, plain.test, covariates=known)
    vae = ea.build("gamma-normal", data, latents=4, encoder="mean-field", network="dense", hidden=(5,))
    torch.nn.init.normal_(vae.encoder.with_covariates[-1].weight, std=0.1)
    network, x, classes = vae.as_encoder(), data.test[:3], known["test"][:3]
    q = vae.posterior(x, covariates=classes, refine=False)
    torch.testing.assert_close(network(x, classes), (q.z_mean, q.z_std, q.s_mean, q.s_std))
    assert not network.training
    assert all(weight.requires_grad for weight in network.encoder.parameters())
    assert not any(weight.requires_grad for weight in network.decoder.parameters())
    with pytest.raises(ea.EavaeError, match="the class 7"):
        network(x, classes + 7)


def test_the_check_reports_each_sites_worst_element_and_one_bad_site_fails_it():
    model = with_spare_units(torch.zeros(3), torch.tensor([1, 0.7, 1]))
    found = check_guide(model(), Observations(X.repeat(3, 1)))
    error = 0.9 - (2 * scipy.stats.norm.cdf(0.7 * scipy.stats.norm.ppf(0.95)) - 1)
    assert found.coverage == pytest.approx({"z": 0.9, "spare": 0.9 - error / 3}, abs=1e-3)
    assert found.coverage_error == pytest.approx({"z": 0, "spare": error}, abs=5e-3)
    assert (found.passed, found.observations) == (False, 21)


def test_one_latent_whose_interval_is_too_narrow_or_shifted_has_its_row_refined():
    root = torch.linalg.cholesky(COVARIANCE)
    for shift, factor, is_refined in [(0.3, 1, False), (0, 0.85, False), (1, 1, True), (0, 0.7, True)]:
        program = FactorModel(
            lambda mean, shift=shift, factor=factor: dist.MultivariateNormal(
                mean + shift * root[:, 1], scale_tril=root * torch.tensor([1, factor])
            )
        )
        program.guide_is_accurate = True
        assert needs_refining(program, Observations(X)).tolist() == [is_refined] * 7
