"""The programs of "Extend the model" do what it says, and a subclass needs only what is new."""

import math

import own_code
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import REPOSITORY
from own_code import UNITS, build
from pyro import poutine
from pyro.infer import RenyiELBO, TraceEnum_ELBO
from test_manual import blocks_of
from torch import nn

import pyro_eavae as ea

pytestmark = pytest.mark.filterwarnings("ignore::pyro_eavae.errors.EavaeWarning")
DATA = own_code.images()
X = DATA.test[:7]
MEANS = torch.tensor([-1.0, 1.0])


@pytest.fixture(scope="module")
def page():
    """The page's names after its three programs, on smaller patches and without the detector."""
    fit, load_data = ea.fit, ea.load_data
    names = {"__name__": "manual"}

    def short_fit(*given, **options):
        return fit(*given, **options | {"steps": 60 if "loss" in options else 300, "detector": False})

    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.setattr(ea, "load_data", lambda name: load_data(name, size=8, patch_count=3000))
        patch.setattr(ea, "fit", short_fit)
        for program in list(blocks_of((REPOSITORY / "docs/how-to/extend-the-model.md").read_text("utf-8")))[:3]:
            exec(program, names)
    return names


@pytest.mark.slow
def test_the_pages_models_learn_what_they_add_and_the_checks_follow_them(page):
    vae, x = page["noisy"].vae, page["patches"].test[:6]
    clean = vae.reconstruct(x, refine=False)
    for sd in (0.3, 1.5):
        noise = vae.posterior(clean + sd * torch.randn_like(x)).mean["noise"]
        assert noise.median().item() == pytest.approx(sd, rel=0.25)

    assert page["accuracy"] > 0.6  # chance is 0.1

    vae = page["weighted"].vae
    one_by_one = [page["loss"].loss(vae.model, vae.guide, x) for _ in range(20)]
    elbo = pyro.infer.Trace_ELBO(64, 1, vectorize_particles=True).loss(vae.model, vae.guide, x)
    assert ea.log_likelihood(vae, x).sum() > -sum(one_by_one) / 20 > -elbo

    for name in ("noisy", "semi", "weighted"):
        assert ea.ppc(page[name], images=4, replicates=4, temperatures=2)["ranking"].results
        assert ea.audit(page[name], images=5, draws=4, chains=2, nuts_images=0).facts["verdict"] == "unknown"
    ranking = ea.compare([page["noisy"], page["weighted"]], images=4, temperatures=2)["ranking"]
    assert ranking.results["all runs"].sizes["run"] == 2


class Regresses(ea.EAVAE):
    """Its label is a number, which the first unit is to predict."""

    def model(self, x, *args, labels=None, **kwargs):
        _, z = super().model(x, *args, **kwargs)
        with pyro.plate("images", len(x)):
            if labels is not None:
                pyro.sample("label", dist.Normal(z[..., 0], 0.05), obs=labels)


@pytest.mark.parametrize("tuned", [True, False])
def test_labels_reach_training_row_by_row_and_no_check(tuned):
    splits = {split: getattr(DATA, split) for split in ("train", "val", "test")}
    data = ea.Data(*splits.values(), labels={split: 10 * (x[:, 0, 0, 0] - 0.5) for split, x in splits.items()})
    vae = build(data, "vae-normal", model_class=Regresses, encoder="mean-field", likelihood="normal")
    options = {"steps": 150 if tuned else 60, "learning_rate": 0.05, "detector": False, "tuned": tuned}
    z = ea.fit(vae, data, **options).vae.posterior(data.test, refine=False).z_mean
    assert torch.corrcoef(torch.stack([z[:, 0], data.labels["test"]]))[0, 1] > 0.8
    plain = build(data, "vae-normal", encoder="mean-field", likelihood="normal")
    plain.load_state_dict(vae.state_dict())
    torch.testing.assert_close(*(ea.log_likelihood(each, X[:2], 2) for each in (vae, plain)), atol=1, rtol=0.1)
    with pytest.raises(ea.EavaeError, match="labels"):
        ea.fit(build(DATA, model_class=Regresses), DATA, steps=1)


def test_the_importance_weighted_loss_is_that_of_each_observation():
    vae, loss = build(DATA), RenyiELBO(alpha=0, num_particles=5, vectorize_particles=True, max_plate_nesting=1)
    torch.manual_seed(0)
    with pyro.plate("draws", 5, dim=-2):
        guide = poutine.trace(vae.guide).get_trace(X)
        model = poutine.trace(poutine.replay(vae.model, guide)).get_trace(X)
    log_p, log_q = (
        sum(trace.nodes[name]["fn"].log_prob(trace.nodes[name]["value"]) for name in names)
        for trace, names in ((model, "szx"), (guide, "sz"))
    )
    torch.manual_seed(0)
    expected = ((log_p - log_q).logsumexp(0) - math.log(5)).sum().item()
    assert -loss.loss(vae.model, vae.guide, X) == pytest.approx(expected, rel=1e-4)


def test_each_subclass_in_a_line_may_open_the_plate_again():
    def adding(base, site):
        class Added(base):
            def model(self, x, *args, **kwargs):
                super().model(x, *args, **kwargs)
                with pyro.plate("images", len(x)):
                    pyro.sample(site, dist.Normal(2.0, 0.5))

            def guide(self, x, *args, **kwargs):
                super().guide(x, *args, **kwargs)
                with pyro.plate("images", len(x)):
                    pyro.sample(site, dist.Normal(1.0, 1.0))

        return Added

    q = build(DATA, model_class=adding(adding(ea.EAVAE, "a"), "b")).posterior(X[:2])
    assert [*q.mean["a"].tolist(), *q.std["b"].tolist()] == pytest.approx([2, 2, 0.5, 0.5], abs=0.1)


def test_a_mask_belongs_to_the_batch_and_not_to_another_tensor_of_its_shape():
    class EncodesAnother(ea.EAVAE):
        def guide(self, x, *args, **kwargs):
            self.found = [self.encode(each).s.mean for each in (x, DATA.train[:7])]
            super().guide(x)

    vae, seen = build(DATA, model_class=EncodesAnother), torch.arange(6) < 2
    vae.guide(X, mask=seen)
    torch.testing.assert_close(vae.found, [vae.encode(X, seen).s.mean, vae.encode(DATA.train[:7]).s.mean])
    assert not vae.found[0].allclose(vae.encode(X).s.mean)


def component():
    return pyro.sample("k", dist.Categorical(torch.tensor([0.3, 0.7])), infer={"enumerate": "parallel"})


class MixtureModule(nn.Module):
    def forward(self):
        return dist.LogNormal(MEANS[component()], 0.5)


class MixtureMethod(ea.EAVAE):
    def s_prior(self):
        return dist.LogNormal(MEANS[component()], 0.5)


class MixtureInThePlate(ea.EAVAE):
    def model(self, x, beta_z=1.0, beta_s=1.0):
        with pyro.plate("images", len(x)):
            k = component()
            with poutine.scale(scale=beta_s):
                s = pyro.sample("s", dist.LogNormal(MEANS[k], 0.5))
            with poutine.scale(scale=beta_z):
                z = pyro.sample("z", self.z_prior())
            pyro.sample("x", self.x_given(z, s), obs=x)


@pytest.mark.filterwarnings("ignore:TraceEnum_ELBO found no sample sites")
@pytest.mark.parametrize(
    "options", [{"scale_prior": MixtureModule()}, {"model_class": MixtureMethod}, {"model_class": MixtureInThePlate}]
)
def test_an_enumerated_mixture_on_s_trains_with_the_default_beta(options, tiny):
    vae, loss = ea.build("lognormal-normal", tiny, latents=UNITS + 1, **options), TraceEnum_ELBO(max_plate_nesting=1)
    mixture = dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.3, 0.7])), dist.LogNormal(MEANS, 0.5))
    plain = ea.build("lognormal-normal", tiny, latents=UNITS + 1, scale_prior=mixture)
    run, usual = (ea.fit(each, tiny, steps=4, loss=loss, detector=False) for each in (vae, plain))
    assert usual.settings.plan.beta_s.start != 1
    assert run.metrics.val_loss.iloc[-1] < math.inf

    def loss_of(model):
        torch.manual_seed(0)
        return loss.loss(model, vae.guide, tiny.test[:5])

    plain.decoder.load_state_dict(vae.decoder.state_dict())
    plain.likelihood.load_state_dict(vae.likelihood.state_dict())
    assert loss_of(vae.model) == pytest.approx(loss_of(plain.model), rel=1e-5)
