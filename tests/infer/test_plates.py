"""A program with a global site, plates on both sides of the observations', scales and masks, against sums by hand."""

from contextlib import suppress

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import linear_model
from infer.programs import MARGINAL, SD, FactorModel, MoreSites, Shifted, X, exact, true_mean
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from torch import nn
from torch.distributions import kl_divergence

import pyro_eavae as ea
from pyro_eavae.infer.elbo import fixed_elbo, loss_terms, sampled_losses
from pyro_eavae.infer.log_density import LogDensity
from pyro_eavae.infer.posterior import posterior
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.infer.sites import read_sites
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations

BATCH, COUNTS = Observations(X), torch.tensor([True, False, True])


def mean_field(mean):
    return dist.Normal(mean, SD).to_event(1)


def u_guide(x):
    return dist.Normal(x.T[:3], 0.4)


class Plated(FactorModel):
    """`u` is (3, N), has the weight 2.5, and its middle row is masked. The batch is a tenth of the data."""

    def plates(self, x):
        data = pyro.plate("data", 10 * len(x), subsample=torch.arange(len(x)), dim=-1)
        return data, pyro.plate("parts", 3, dim=-2)

    def model(self, x):
        data, parts = self.plates(x)
        offset = pyro.sample("offset", dist.LogNormal(0.0, 1.0))
        pyro.deterministic("log_offset", offset.log())
        with data:
            with parts, poutine.scale(scale=2.5), poutine.mask(mask=COUNTS[:, None]):
                u = pyro.sample("u", dist.Normal(0.5, 2.0))
            pyro.deterministic("twice", 2 * u)
            pyro.factor("penalty", -x[:, 0].square())
            first = u[..., :1, :] if u.dim() > 2 else u[0]
            pyro.sample("x", dist.Normal((first + offset)[..., None], torch.full((5,), 0.5)).to_event(1), obs=x)

    def guide(self, x):
        data, parts = self.plates(x)
        pyro.sample("offset", dist.LogNormal(0.7, 1e-3))
        with data, parts, poutine.scale(scale=2.5), poutine.mask(mask=COUNTS[:, None]):
            pyro.sample("u", u_guide(x))


def plated_elbo():
    mean = X[:, :1] + torch.tensor(0.7).exp()
    fit = (dist.Normal(mean, 0.5).log_prob(X) - 0.4**2 / (2 * 0.5**2)).sum(1)
    return fit - X[:, 0].square() - 2.5 * kl_divergence(u_guide(X), dist.Normal(0.5, 2.0))[COUNTS].sum(0)


def test_sites_are_told_apart_by_what_grows_with_the_batch():
    sites = read_sites(Plated())
    assert {name: (site.is_local, site.is_data, site.size) for name, site in sites.items() if name != "penalty"} == {
        "offset": (False, False, 1),
        "u": (True, False, 3),
        "x": (True, True, 5),
    }
    assert (sites["u"].batch_of(7), sites["penalty"].is_data) == ((3, 7), False)


def test_sites_are_read_again_when_a_part_is_replaced():
    vae, _ = linear_model()
    assert read_sites(vae)["z"].example.stddev.eq(1).all()
    vae.latent_prior = dist.Normal(0.0, 3.0)
    assert read_sites(vae)["z"].example.stddev.eq(3).all()


def test_sites_that_come_and_go_are_refused():
    class Looped(FactorModel):
        def more_guides(self, x):
            pyro.sample(f"last of {len(x)}", dist.Normal(0.0, 1.0))

    with pytest.raises(ea.EavaeError, match="last of 2, last of 3 come and go"):
        read_sites(Looped())


def test_an_observations_elbo_has_its_scales_and_masks_and_no_share_of_the_data_set():
    program = VectorisedProgram(Plated(), BATCH)
    assert program.broadcasts(True)
    assert fixed_elbo(program, 2000) == pytest.approx(plated_elbo(), abs=0.03)
    assert -sampled_losses(program, 20_000) == pytest.approx(plated_elbo(), abs=0.4)


def test_draws_and_moments_put_the_observations_first():
    q = posterior(Plated(), BATCH, refine=False)
    moments, draws = q.moments(), q.sample(2000)
    assert moments.keys() == {"u", "twice"}
    torch.testing.assert_close(moments["u"], (X[:, :3], torch.full((7, 3), 0.4)))
    torch.testing.assert_close(moments["twice"], (2 * X[:, :3], torch.full((7, 3), 0.8)), atol=1e-3, rtol=0)
    assert draws["u"].mean(0) == pytest.approx(X[:, :3], abs=0.04)
    assert draws["twice"].equal(2 * draws["u"])
    assert draws["offset"].shape == (2000,)
    torch.testing.assert_close(draws["log_offset"], draws["offset"].log())


def test_the_density_fixes_a_global_site_at_its_median_and_leaves_a_masked_latent_to_its_guide():
    density, noise = LogDensity(VectorisedProgram(Plated(), BATCH)), torch.randn(4, 7, 3)
    u = X[:, :3] + 0.4 * noise
    log_ratio = 2.5 * dist.Normal(0.5, 2.0).log_prob(u) - dist.Normal(X[:, :3], 0.4).log_prob(u)
    fit = dist.Normal(u[..., :1] + torch.tensor(0.7).exp(), 0.5).log_prob(X).sum(-1) - X[:, 0].square()
    torch.testing.assert_close(density.log_weights(noise), fit + log_ratio[..., COUNTS].sum(-1))


class Auxiliary(FactorModel):
    def more_guides(self, x):
        pyro.sample("extra", dist.Normal(x[:, 0], 0.3), infer={"is_auxiliary": True})


@pytest.mark.parametrize(
    "program",
    [Plated(), FactorModel(lambda mean: dist.StudentT(9.0, mean, SD).to_event(1))],
    ids=["plates", "sampled kl"],
)
def test_the_terms_of_the_loss_add_up_to_pyros(program):
    torch.manual_seed(0)
    pyros = TraceMeanField_ELBO().loss(program.model, program.guide, X)
    torch.manual_seed(0)
    assert sum(term.sum() for term in loss_terms(program, X).values()).item() == pytest.approx(pyros, rel=1e-5)


def test_a_site_of_the_guide_alone_adds_its_entropy_to_the_elbo():
    with_it, without = (
        fixed_elbo(VectorisedProgram(kind(mean_field), BATCH), 2000) for kind in (Auxiliary, FactorModel)
    )
    assert with_it - without == pytest.approx(dist.Normal(0.0, 0.3).entropy().expand(7), abs=0.1)


def test_a_site_that_the_guide_leaves_out_counts_at_its_mode():
    program = Shifted(lambda mean: dist.Normal(0 * mean, 1e-4).to_event(1))
    shifts, x = torch.tensor([0.0, 1.0])[:, None], torch.linspace(0.5, 0.58, 7)[:, None].expand(7, 5)
    fits = dist.Normal(shifts[..., None], 0.5).log_prob(x).sum(-1)
    best, terms = (fits + dist.Bernoulli(0.3).log_prob(shifts)).max(0), loss_terms(program, x)
    assert 0 < best.indices.sum() < 7
    assert -(terms["x"] + terms["is_shifted"]).detach() == pytest.approx(best.values, abs=0.01)
    assert fixed_elbo(VectorisedProgram(program, Observations(x))) + terms["z"] == pytest.approx(best.values, abs=0.01)


def test_skipping_a_quantile_gives_a_twin_the_draws_of_z_that_follow_s():
    class ScaleFirst(FactorModel):
        def model(self, x):
            with pyro.plate("scales", len(x)):
                pyro.sample("s", dist.Normal(0.0, 1.0))
            super().model(x)

        def guide(self, x):
            with pyro.plate("scales", len(x)):
                pyro.sample("s", dist.Normal(0.0, 1.0))
            super().guide(x)

    scaled, plain = (VectorisedProgram(kind(mean_field), BATCH) for kind in (ScaleFirst, FactorModel))
    torch.testing.assert_close(fixed_elbo(plain, 4, skipped=1), fixed_elbo(scaled, 4))
    assert not fixed_elbo(plain, 4).allclose(fixed_elbo(scaled, 4))


def test_a_model_that_mixes_up_particles_in_silence_is_run_once_for_each():
    class Centred(FactorModel):
        def likelihood(self, z, x, covariates):
            return super().likelihood(z[0] if z.dim() > 2 else z, x, covariates)

    density = LogDensity(VectorisedProgram(Centred(), BATCH))
    assert density.log_weights(density.draw(3)) == pytest.approx(MARGINAL.log_prob(X).expand(3, 7), abs=1e-3)


def test_fixing_adds_to_what_was_fixed_and_leaves_the_original():
    program = VectorisedProgram(MoreSites(), BATCH)
    fixed = program.fixing({"z2": torch.tensor(0.5)})
    assert ([*program.latents], [*fixed.latents]) == (["z", "z2"], ["z"])
    assert not fixed.fixing({"z": torch.zeros(2)}).latents
    density = LogDensity(fixed)
    log_joint = MARGINAL.log_prob(X - 0.5) + dist.Normal(0.0, 1.0).log_prob(torch.tensor(0.5))
    kl = kl_divergence(exact(true_mean(X)), exact(true_mean(X - 0.5)))
    assert density.log_weights(torch.zeros(1, 7, 2))[0] == pytest.approx(log_joint - kl, abs=1e-3)


def test_a_guide_that_encodes_two_things_gets_the_encoding_of_each():
    class Mirrored(ea.EAVAE):
        def guide(self, x, *args, **kwargs):
            self.encode(-x)
            super().guide(x, *args, **kwargs)

    (plain, data), (mirrored, _) = linear_model(), linear_model(model_class=Mirrored)
    first, second = (vae.posterior(data.test[:3], refine=False) for vae in (plain, mirrored))
    torch.testing.assert_close(first.z_mean, second.z_mean)


def test_evaluating_puts_every_modules_own_mode_back_even_after_an_error():
    module = nn.Sequential(nn.Dropout(), nn.Dropout().eval())
    precision = torch.backends.cudnn.conv.fp32_precision
    with suppress(ZeroDivisionError), evaluating(module):
        assert not any(part.training for part in module.modules())
        assert dist.Normal(torch.nan, 1.0).mean.isnan()
        raise ZeroDivisionError
    assert [part.training for part in module.modules()] == [True, True, False]
    assert torch.backends.cudnn.conv.fp32_precision == precision
