"""A model owns its weights, and Pyro's store only refers to them."""

import own_code
import pyro
import pyro.distributions as dist
import pytest
import torch
from own_code import UNITS, build
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroParam
from torch import nn

import pyro_eavae as ea

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed form")
DATA = own_code.images()
X = DATA.test[:7]


@pytest.fixture(autouse=True)
def store():
    with pyro.get_param_store().scope():
        yield pyro.get_param_store()


def step(model, guide):
    SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO()).step(X)


@pytest.mark.parametrize("use", [lambda vae: vae.model(X), lambda vae: vae.posterior(X), lambda vae: vae.sample(1)])
@pytest.mark.parametrize("is_new_model", [False, True])
def test_loading_the_store_is_an_error_and_the_file_still_holds_the_weights(store, use, is_new_model):
    trained = build(DATA)
    step(trained.model, trained.guide)
    pyro.param("unrelated", torch.ones(2))
    store.save("store.pt")
    store.clear()  # as in a new process
    vae = build(DATA) if is_new_model else trained
    store.set_state(torch.load("store.pt", weights_only=False))  # as `load` does, which fails in Pyro 1.9.1
    saved = {name.partition("$$$")[2]: weight for name, weight in store.named_parameters()}
    with pytest.raises(ea.EavaeError, match="load_state_dict"):
        use(vae)
    assert "unrelated" in store
    vae.load_state_dict(saved, strict=False)
    assert vae.posterior(X, refine=False).z_mean.equal(trained.posterior(X, refine=False).z_mean)


def test_stock_svi_trains_a_weight_that_is_not_contiguous_or_was_replaced():
    vae = build(DATA)
    step(vae.model, vae.guide)
    vae.decoder.weight = nn.Parameter(torch.linalg.qr(torch.randn(own_code.PIXELS, UNITS)).Q)
    before = vae.decoder.weight.detach().clone()
    assert not before.is_contiguous()
    step(vae.model, vae.guide)
    assert (vae.decoder.weight - before).abs().median().item() == pytest.approx(0.01, rel=0.01)


class Located(PyroModule):
    def __init__(self, family, location):
        super().__init__()
        self.family, self.location = family, PyroParam(torch.tensor(location))

    def forward(self):
        return self.family(self.location, 1.0)


def test_pyro_modules_whose_weights_have_one_name_share_nothing(store):
    pyro.param("location", torch.tensor(9.0))
    vae = build(DATA, scale_prior=Located(dist.LogNormal, 1.0), latent_prior=Located(dist.Normal, -1.0))
    step(vae.model, vae.guide)
    moved = [abs(vae.scale_prior.loc.item() - 1), abs(vae.latent_prior.loc.item() + 1)]
    assert moved == pytest.approx([0.01, 0.01], rel=0.01)
    assert store["location"] == 9


@pytest.mark.parametrize("kind", ["x_given", "PyroModule prior"])
def test_an_autoguide_trains_beside_a_users_code(kind):
    vae = build(DATA, **own_code.OPTIONS[kind]())
    frozen, before = pyro.poutine.block(vae.model, hide_types=["param"]), vae.queries.fingerprint()
    guide = AutoNormal(frozen)
    guide(X)
    start = guide.locs.z.detach().clone()
    step(frozen, guide)
    assert (guide.locs.z != start).all()
    assert vae.queries.fingerprint() == before
