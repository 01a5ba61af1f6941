"""The guide as a plain module."""

import own_code
import pytest
import torch
from own_code import build
from torch import nn

import pyro_eavae as ea

DATA = own_code.images()
X = DATA.test[:3]
MODELS = [
    {"model": "gamma-laplace"},
    {"model": "softlaplace-normal"},
    {"model": "gamma-laplace", "scales": 2, "learn_prior": "both"},
    {"model": "lognormal-normal", "network": "conv", "hidden": (2, 2)},
    {"model": "vae-laplace"},
]


@pytest.mark.parametrize("options", MODELS, ids=str)
def test_it_gives_the_guides_moments_with_the_right_gradients(options):
    vae = build(DATA, **options)
    q, network = vae.posterior(X, refine=False), vae.as_encoder()
    torch.testing.assert_close(network(X), (q.z_mean, q.z_std, q.s_mean, q.s_std))
    x = X[:1].double().requires_grad_()
    network.double()
    assert torch.autograd.gradcheck(lambda x: torch.cat([part.flatten() for part in network(x)]), x, atol=1e-4)
    assert vae.decoder.state_dict().popitem()[1].dtype == torch.float32


@pytest.mark.parametrize("options", [MODELS[0], MODELS[3]], ids=str)
def test_it_trains_saves_and_exports_inside_another_module(options):
    class Classifier(nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.encoder = build(DATA, seed=seed, **options).as_encoder()

        def forward(self, x):
            return torch.column_stack(self.encoder(x))

    first, second = Classifier(0), Classifier(1)
    first(X).sum().backward()
    assert all(weight.grad is not None for weight in first.parameters() if weight.requires_grad)
    assert not first(X).allclose(second(X))
    second.load_state_dict(first.state_dict())
    assert first(X).equal(second(X))
    exported = torch.export.export(first, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.testing.assert_close(exported.module()(DATA.test[5:12]), first(DATA.test[5:12]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_takes_16_bits(dtype):
    vae = build(DATA, model="gamma-laplace")
    for narrow, wide in zip(vae.as_encoder().to(dtype)(X.to(dtype)), vae.as_encoder()(X)):
        assert narrow.dtype == dtype
        torch.testing.assert_close(narrow.float(), wide, atol=0.05, rtol=0.05)


def test_a_guide_of_ones_own_is_refused():
    with pytest.raises(ea.EavaeError, match="guide of its own"):
        build(DATA, model_class=own_code.FromScratch).as_encoder()


def test_decode_has_gradients():
    vae = build(DATA).double()
    z, s = torch.randn(2, own_code.UNITS).double().requires_grad_(), torch.ones(2).double().requires_grad_()
    assert torch.autograd.gradcheck(vae.decode, (z, s))
