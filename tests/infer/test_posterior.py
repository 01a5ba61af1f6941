"""Any guide and any site: the answers of plain Pyro programs, against closed forms and their own draws."""

import pickle

import own_code
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import linear_model
from infer.programs import (
    COVARIANCE,
    MARGINAL,
    SD,
    SIGMA,
    WEIGHT,
    FactorModel,
    Labelled,
    MoreSites,
    Shifted,
    X,
    true_mean,
)
from pyro.distributions import transforms
from pyro.infer.autoguide import AutoDiagonalNormal, AutoNormal

import pyro_eavae as ea
from pyro_eavae.infer.elbo import fixed_elbo
from pyro_eavae.infer.posterior import reconstruct
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.models.posterior import posterior, summarise_guide
from pyro_eavae.observations import Observations

BATCH, PROGRAM = Observations(X), FactorModel(lambda mean: dist.Normal(mean + 1, 1.0).to_event(1))


def flow(layer):
    def z_guide(mean):
        base = dist.Normal(torch.zeros_like(mean), 0.3).to_event(1)
        return dist.TransformedDistribution(base, [layer, transforms.AffineTransform(mean, 1.0, cache_size=1)])

    return z_guide


def mixture(mean):
    components = dist.Normal(mean[..., None] + torch.tensor([-0.5, 0.5]), 0.2)
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(*mean.shape, 2)), components).to_event(1)


GUIDES = {
    "spline": lambda: flow(transforms.spline_coupling(2)),
    "autoregressive": lambda: flow(transforms.affine_autoregressive(2)),
    "no inverse": lambda: flow(transforms.planar(2)),
    "mixture": lambda: mixture,
    "no quantile": lambda: lambda mean: dist.StudentT(9.0, mean, 0.2).to_event(1),
}


@pytest.mark.parametrize("name", GUIDES)
def test_any_guide_reports_its_own_moments_and_is_refined_to_the_truth(name):
    z_guide = GUIDES[name]()
    program, draws = FactorModel(z_guide), z_guide(true_mean(X)).sample((10_000,))
    q = posterior(program, BATCH, refine=False)
    assert ((q.z_mean - draws.mean(0)) / draws.std(0)).abs().max() < 0.06
    assert (q.z_std / draws.std(0) - 1).abs().max() < 0.06
    if name != "no inverse":  # which cannot be vectorised, and is slow
        refined = posterior(program, BATCH)
        assert ((refined.z_mean - true_mean(X)) / SD).abs().max() < 0.25
        assert (refined.z_std / SD - 1).abs().max() < 0.2


def test_the_elbo_that_score_uses_is_that_of_the_flow():
    """This flow is the posterior, so every draw gives log p(x)."""

    def z_guide(mean):
        base = dist.Normal(torch.zeros_like(mean), 1.0).to_event(1)
        turn = transforms.LowerCholeskyAffine(torch.zeros(2), torch.linalg.cholesky(COVARIANCE))
        return dist.TransformedDistribution(base, [turn, transforms.AffineTransform(mean, 1.0)])

    q, reconstruction, elbo = summarise_guide(FactorModel(z_guide), BATCH, elbo=True)
    assert elbo == pytest.approx(MARGINAL.log_prob(X), abs=1e-4)
    assert q.z_std == pytest.approx(SD.expand(7, 2), rel=1e-3)
    assert reconstruction == pytest.approx(true_mean(X) @ WEIGHT.T, abs=1e-4)
    assert (fixed_elbo(VectorisedProgram(FactorModel(mixture), BATCH), 200) < elbo - 1).all()


def test_a_second_latent_and_a_deterministic_site_are_reported():
    weight = torch.cat([WEIGHT, torch.ones(5, 1)], 1)
    covariance = torch.linalg.inv(torch.eye(3) + weight.T @ weight / SIGMA**2)
    mean = X @ weight @ covariance / SIGMA**2
    refined, guide = (posterior(MoreSites(), BATCH, refine) for refine in (None, False))
    assert refined.mean["z2"] == pytest.approx(mean[:, 2], abs=1e-3)
    assert refined.mean["total"] == pytest.approx(mean.sum(1), abs=1e-3)
    assert refined.std["total"] == pytest.approx(covariance.sum().sqrt().expand(7), rel=1e-3)
    assert guide.mean["z2"] == pytest.approx(X.mean(1), abs=1e-5)
    assert guide.std["total"] == pytest.approx((COVARIANCE.sum() + 0.3**2).sqrt().expand(7), rel=1e-3)
    for q in (refined, guide):
        draws = q.sample(4000)
        assert draws["total"] == pytest.approx(draws["z"].sum(-1) + draws["z2"], abs=1e-5)
        assert draws["total"].std(0) == pytest.approx(q.std["total"], rel=0.06)
    assert "total" in ea.to_arviz(MoreSites(), X, 3)["posterior"]


def test_a_second_observed_site_informs_the_posterior_and_stays_out_of_log_p():
    y = torch.linspace(-1, 1, 7)[:, None]
    precision = torch.linalg.inv(COVARIANCE) + torch.diag(torch.tensor([100.0, 0]))
    mean = (X @ WEIGHT / SIGMA**2 + torch.cat([100 * y, 0 * y], 1)) @ torch.linalg.inv(precision)
    assert posterior(Labelled(), Observations(X, covariates=y)).z_mean == pytest.approx(mean, abs=1e-2)
    assert ea.log_likelihood(Labelled(), X, 2, covariates=y) == pytest.approx(MARGINAL.log_prob(X), abs=1e-2)
    groups = ea.to_arviz(Labelled(), X, 3, covariates=y)
    z = torch.tensor(groups["posterior"]["z"].values)
    of_x, of_y = dist.Normal(z @ WEIGHT.T, SIGMA).log_prob(X).sum(-1), dist.Normal(z[..., 0], 0.1).log_prob(y[:, 0])
    assert groups["conditional_log_likelihood"]["x"].values == pytest.approx(of_x.numpy(), abs=1e-3)
    assert groups["conditional_log_likelihood"]["y"].values == pytest.approx(of_y.numpy(), abs=1e-3)
    assert groups["observed_data"]["y"].values == pytest.approx(y[:, 0].numpy())
    assert groups["posterior_predictive"]["y"].dims == ("chain", "draw", "observation")


def test_a_discrete_site_gives_the_exact_mixture():
    share = (MARGINAL.log_prob(X - 1) - MARGINAL.log_prob(X) + torch.tensor(0.3).logit()).sigmoid()
    assert ((share > 0.1) & (share < 0.9)).any()
    mean = true_mean(X).lerp(true_mean(X - 1), share[:, None])
    q = posterior(Shifted(), BATCH)
    assert q.z_mean == pytest.approx(mean, abs=1e-2)
    assert q.sample(5000)["is_shifted"].mean(0) == pytest.approx(share, abs=0.03)
    assert reconstruct(Shifted(), BATCH) == pytest.approx(mean @ WEIGHT.T + share[:, None], abs=2e-2)


def test_what_cannot_be_refined_names_the_way_out(monkeypatch):
    class Counted(FactorModel):
        def likelihood(self, z, x, covariates):
            return dist.Normal(z @ self.weight.T + pyro.sample("count", dist.Poisson(1.0))[..., None], SIGMA)

        def more_guides(self, x):
            pyro.sample("count", dist.Poisson(2.0))

    assert posterior(Counted(), BATCH, refine=False).sample(2000)["count"].mean() == pytest.approx(2, abs=0.1)
    monkeypatch.setattr("pyro_eavae.infer.fullrank.MOST_LATENTS", 1)
    for program in (Counted(), FactorModel()):
        with pytest.raises(ea.EavaeError, match="refine=False"):
            posterior(program, BATCH)


def test_a_guide_answers_only_if_it_passed_and_only_for_whole_observations_on_which_it_is_right():
    """This guide is a little off everywhere, which tells its answers from refined ones, and far off for two rows."""

    def z_guide(mean):
        is_biased, is_narrow = mean.isclose(true_mean(X)[1]), mean[..., :1, None].isclose(true_mean(X)[4, 0])
        return dist.MultivariateNormal(mean + SD * (0.1 + is_biased), COVARIANCE * torch.where(is_narrow, 0.4, 1))

    def refined_rows(batch=BATCH, **options):
        q = posterior(program, batch, **options)
        assert ((q.sample(4000)["z"].mean(0) - q.z_mean) / SD).abs().max() < 0.06
        return ((q.z_mean - posterior(program, batch, refine=False).z_mean) / SD).abs().amax(1).gt(0.05).tolist()

    program = FactorModel(z_guide)
    assert all(refined_rows())
    program.guide_is_accurate = True
    assert refined_rows() == [row in (1, 4) for row in range(7)]
    assert refined_rows(program.observations(X, torch.arange(35).reshape(7, 5) != 30)) == [
        row in (1, 4, 6) for row in range(7)
    ]
    assert all(refined_rows(refine=True))
    assert posterior(program, BATCH).z_std == pytest.approx(SD.expand(7, 2), rel=0.01)
    assert reconstruct(program, BATCH)[1] == pytest.approx(true_mean(X)[1] @ WEIGHT.T, abs=1e-3)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("auto_guide", [AutoNormal, AutoDiagonalNormal])
@pytest.mark.parametrize("refine", [False, True])
def test_a_global_site_under_an_autoguide_is_shared_by_all_chunks(auto_guide, refine):
    class Offset(FactorModel):
        def __init__(self):
            super().__init__()
            self.auto = auto_guide(self.prior, init_loc_fn=lambda _: torch.tensor(2.0), init_scale=0.01)
            self.auto()

        def prior(self):
            return pyro.sample("offset", dist.Normal(0.0, 5.0))

        def model(self, x):
            offset = self.prior()
            with pyro.plate("data", len(x)):
                z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
                pyro.deterministic("seen", offset + 0 * z[..., 0])
                pyro.sample("x", dist.Normal(z @ self.weight.T + offset[..., None], SIGMA).to_event(1), obs=x)

        def guide(self, x):
            self.auto()
            super().guide(x - 2)

    pyro.clear_param_store()
    q = posterior(Offset(), BATCH, refine)
    draws = q.sample(50)
    assert q.z_mean == pytest.approx(true_mean(X - 2), abs=1e-2)
    assert draws["offset"].mean() == pytest.approx(2, abs=0.01)
    assert draws["seen"].equal(draws["offset"][:, None].expand(-1, 7))


@pytest.mark.filterwarnings("ignore:.*no closed form")
def test_a_hierarchical_prior_draws_with_its_learned_spread():
    vae = own_code.build(own_code.images(), scale_prior=own_code.HierarchicalPrior())
    (location,) = (weight for name, weight in vae.scale.named_parameters() if "loc" in name)
    spreads = {}
    for spread in (0.1, 1.5):
        location.data.fill_(torch.tensor(spread).log())
        prior = ea.to_arviz(vae, own_code.images().test[:4], 300, refine=False)["prior"]
        assert torch.tensor(prior["s"].values).log().std() == pytest.approx(spread, rel=0.1)
        spreads[spread] = (vae.sample(2000) - vae.queries.background).flatten(1).norm(dim=1).log().var()
    assert spreads[1.5] - spreads[0.1] == pytest.approx(1.5**2 - 0.1**2, rel=0.12)


def test_refining_works_in_inference_mode():
    with torch.inference_mode():
        batch = Observations(X.clone(), torch.ones(7, 5, dtype=torch.bool))
        assert ea.log_likelihood(PROGRAM, X, 2) == pytest.approx(MARGINAL.log_prob(X), abs=1e-2)
        q = posterior(PROGRAM, batch)
        assert q.sample(2)["z"].shape == (2, 7, 2)
        assert reconstruct(PROGRAM, batch) == pytest.approx(true_mean(X) @ WEIGHT.T, abs=1e-3)


def test_decode_has_gradients_when_its_inputs_ask_for_them():
    vae, _ = linear_model("gamma-laplace")
    z, s = torch.randn(4, 3, requires_grad=True), torch.full((4,), 2.0, requires_grad=True)
    vae.decode(z, s).sum().backward()
    weight = vae.decoder.weight.detach()
    assert z.grad == pytest.approx(2 * weight.sum(0).expand(4, 3), abs=1e-5)
    assert s.grad == pytest.approx((z.detach() @ weight.T).sum(1), abs=1e-5)
    assert not vae.decode(z.detach(), s.detach()).requires_grad


@pytest.mark.parametrize("refine", [False, True])
def test_a_posterior_pickles_may_be_empty_and_never_draws_from_other_weights(refine):
    vae, data = linear_model("gamma-laplace")
    q, empty = (vae.posterior(x, refine=refine) for x in (data.test[:2], data.test[:0]))
    assert (empty.z_mean.shape, empty.sample(5)["s"].shape) == ((0, 3), (5, 0))
    copied = pickle.loads(pickle.dumps(q))
    vae.decoder.weight.data.add_(1)
    assert copied.sample(3000)["s"].mean(0) == pytest.approx(q.s_mean, rel=0.1)
    with pytest.raises(ea.EavaeError, match="weights have changed"):
        q.sample()
