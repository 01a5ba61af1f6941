"""What a subclass's program is given, what is found out about it, and when it is refused."""

import own_code
import pyro
import pyro.distributions as dist
import pytest
import torch
from models.untrained import assert_close, model_of, overriding
from pyro import poutine
from torch import nn

import pyro_eavae as ea
from pyro_eavae.models import validate
from pyro_eavae.observations import Observations

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed form")
X = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
BATCH, STANDARD, COIN = Observations(X[:3]), dist.Normal(0.0, 1.0), dist.Bernoulli(0.5)
STRAY = nn.Parameter(torch.zeros(()))


def adding(in_model=None, in_guide=None):
    """Our program, and then a function of the model and the batch on each side."""

    class Added(ea.EAVAE):
        def model(self, x, *args, **kwargs):
            super().model(x, *args, **kwargs)
            in_model and in_model(self, x)

        def guide(self, x, *args, **kwargs):
            super().guide(x, *args, **kwargs)
            in_guide and in_guide(self, x)

    return Added


def site(distribution=STANDARD, **options):
    return lambda *_: pyro.sample("extra", distribution, **options)


def strays(*_):
    pyro.sample("extra", dist.Bernoulli(logits=STRAY))


def sampling(z="z", x="x", columns=5, is_s_local=True):
    class Sampling(ea.EAVAE):
        def guide(self, batch, *args, **kwargs):
            is_s_local or pyro.sample("s", dist.LogNormal(0.0, 1.0))
            with pyro.plate("images", len(batch)):
                pyro.sample(z, self.z_prior())

        def model(self, batch, *args, **kwargs):
            is_s_local or pyro.sample("s", dist.LogNormal(0.0, 1.0))
            with pyro.plate("images", len(batch)):
                pyro.sample(z, self.z_prior())
                pyro.sample(x, STANDARD.expand([columns]).to_event(1), obs=batch[:, :columns])

    return Sampling


@pytest.mark.parametrize(
    ("model_class", "words"),
    [
        (adding(in_guide=site()), "The guide samples 'extra', and the model does not"),
        (adding(strays, site(COIN)), "does not own"),
        (adding(site(COIN), strays), "does not own"),
        (adding(site(dist.LogNormal(0.0, 1.0)), site(dist.Normal(-9.0, 1.0))), "support"),
        (sampling(z="code"), "needs the site 'z'"),
        (sampling(x="row"), "needs the site 'x'"),
        (sampling(columns=4), "'x' has 4 numbers"),
        (sampling(is_s_local=False), "each observation's scale"),
    ],
)
def test_a_program_that_cannot_be_trained_is_refused_by_build(model_class, words):
    with pytest.raises(ea.EavaeError, match=words):
        model_of(X, model_class=model_class)


def test_a_guide_may_have_an_auxiliary_site():
    model_of(X, model_class=adding(in_guide=site(infer={"is_auxiliary": True})))


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"likelihood": Returns(lambda signal: dist.Normal(signal[:, :1], 1.0))}, r"batch shape \(7, 1\)"),
        ({"likelihood": Returns(lambda x: dist.Normal(x[..., None], 1.0).to_event(1))}, r"event shape \(1,\)"),
        ({"decoder": Returns(lambda z: (z, z))}, "gave a tuple"),
        ({"encoder": Returns(lambda x: x.T)}, r"gave a tensor \(5, 7\)"),
    ],
)
def test_a_module_with_the_wrong_result_is_refused(options, words):
    with pytest.raises(ea.EavaeError, match=words):
        model_of(X, **options)


def weighted_site(vae, x):
    with vae.once_per_data_set(x):
        pyro.sample("extra", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 1.0))


def test_a_global_site_that_would_count_in_every_batch_is_found():
    for extra, found in ((site(), ["extra"]), (weighted_site, [])):
        assert validate.global_sites_counted_per_batch(model_of(X, model_class=adding(extra, extra)), BATCH) == found


def test_a_guide_that_is_not_reparameterised_is_no_case_for_the_mean_field_elbo():
    coin = site(COIN)
    assert "'extra' is not reparam" in validate.why_not_mean_field(model_of(X, model_class=adding(coin, coin)), BATCH)
    assert validate.why_not_mean_field(model_of(X), BATCH) is None


def test_the_guide_of_a_global_site_is_part_of_what_the_model_learned():
    vae = model_of(X, model_class=adding(site(), weighted_site))
    assert set(validate.guide_only_weights(vae, BATCH)) == set(vae.encoder.parameters())


def test_the_one_beta_that_a_side_ignores_is_named():
    class Ignores(ea.EAVAE):
        def guide(self, x, beta_z=1.0, beta_s=1.0):
            super().guide(x, beta_z)

    assert validate.sites_that_ignore_beta(model_of(X, model_class=Ignores), BATCH) == {"s": "guide"}
    assert validate.sites_that_ignore_beta(model_of(X), BATCH) == {}


def count_on_the_class(vae, _):
    type(vae).calls = getattr(vae, "calls", 0) + 1


@pytest.mark.parametrize(
    ("work", "keeps_state"),
    [
        (count_on_the_class, True),
        (lambda vae, _: setattr(vae, "level", getattr(vae, "level", 0.0) + 0.5), True),
        (lambda vae, _: vae.likelihood.offset.add_(1), False),
    ],
)
def test_a_counter_is_state_in_python_and_a_buffer_is_not_and_is_put_back(work, keeps_state):
    vae = model_of(X, model_class=adding(work))
    offset = vae.likelihood.offset.clone()
    assert validate.keeps_state_in_python(vae, BATCH) == keeps_state
    assert vae.likelihood.offset.equal(offset)


@pytest.mark.parametrize(
    ("options", "is_builtin"),
    [
        ({"decoder": nn.Linear(2, 5), "scale_prior": dist.Gamma(3.0, 1.0)}, True),
        ({"scale_prior": own_code.HierarchicalPrior()}, False),
        ({"likelihood": Returns(lambda signal: dist.Normal(signal, 1.0))}, False),
        *(({"model_class": overriding(name)}, False) for name in ("s_prior", "s_guide", "encode")),
    ],
)
def test_the_sites_are_ours_unless_a_users_code_could_add_to_them(options, is_builtin):
    assert model_of(X, **options).queries.has_builtin_sites == is_builtin


def test_a_method_gets_the_keywords_that_it_takes_and_that_have_a_value():
    taken = []

    class Takes(ea.EAVAE):
        def model(self, x, beta_z=1.0, beta_s=1.0, mask=None):
            taken.append({"mask": mask})
            super().model(x, beta_z, beta_s)

        def guide(self, x, *args, **kwargs):
            taken.append(kwargs)
            super().guide(x, *args)

        def x_given(self, z, s, covariates):
            taken.append({"covariates": covariates})
            return super().x_given(z, s)

    classes, seen = torch.arange(40) % 2, X[:3] < 1
    vae = model_of(X, covariates=classes, model_class=Takes)
    taken.clear()
    vae.model(X[:3], 1.0, 1.0, mask=seen, covariates=classes[:3])
    vae.guide(X[:3], covariates=classes[:3])
    torch.testing.assert_close(taken, [{"mask": seen}, {"covariates": classes[:3]}, {"covariates": classes[:3]}])


def test_a_subclass_may_pass_on_other_covariates_than_it_was_given():
    class Swaps(ea.EAVAE):
        def model(self, x, *args, covariates):
            super().model(x, *args, covariates=1 - covariates)

    classes, latents = torch.arange(40) % 2, {"s": torch.ones(2), "z": torch.zeros(2, 2)}
    vae = model_of(X + 9 * classes[:, None], covariates=classes, model_class=Swaps)
    nodes = poutine.trace(poutine.condition(vae.model, latents)).get_trace(X[:2], covariates=classes[:2]).nodes
    assert_close(nodes["x"]["fn"].mean, vae.x_given(latents["z"], latents["s"], classes[1:3]).mean)


def test_a_mask_is_refused_if_the_site_x_does_not_hold_the_batchs_values():
    class Halves(ea.EAVAE):
        def model(self, x, *args, mask=None):
            super().model(x, *args) if mask is None else pyro.sample("x", STANDARD, obs=x[:1])

    with pytest.raises(ea.EavaeError, match="A mask cannot apply"):
        model_of(X, model_class=Halves).model(X[:2], mask=X[:2] < 1)


def test_the_prior_of_a_subclass_is_exact_where_its_model_samples_what_it_declares():
    class Declares(ea.EAVAE):
        def s_prior(self):
            return dist.LogNormal(0.5, 0.2)

    prior = model_of(X, model_class=Declares).queries.prior_of("s")
    assert (type(prior), prior.loc.item()) == (dist.LogNormal, 0.5)


def test_a_pyro_param_starts_at_its_value_keeps_its_constraint_and_is_found_again_by_name():
    found = []

    def declare(*_):
        found.append(pyro.param("a.b", lambda: torch.tensor(3.0), constraint=dist.constraints.greater_than(2)))
        found.extend([pyro.param("a.b"), pyro.param("c", init_tensor=torch.tensor(-4.0))])

    vae = model_of(X, model_class=adding(declare))
    assert_close(torch.stack(found[-3:]), [3, 3, -4])
    vae.get_parameter("param:a:b").data.fill_(-50)
    vae.model(X[:2])
    assert_close(torch.stack(found[-3:]), [2, 2, -4])


def test_stock_svi_is_told_of_no_frozen_weight():
    vae = model_of(X)
    vae.decoder.requires_grad_(False)
    names = [name.partition("$$$")[2] for name in poutine.trace(vae.model).get_trace(X[:2]).param_nodes]
    assert names == [name for name, weight in vae.named_parameters() if weight.requires_grad]
