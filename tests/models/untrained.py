"""Small untrained models, whose training split is exactly the values that a test gives."""

import torch

import pyro_eavae as ea


def data_of(train, covariates=None, **options):
    """The held-out observations are the first few, each with its values moved along by one place."""
    held_out = train[:5].flatten(1).roll(1, 1).reshape(-1, *train.shape[1:])
    if covariates is not None:
        options["covariates"] = {"train": covariates, "val": covariates[:2], "test": covariates[2:5]}
    return ea.Data(train, held_out[:2], held_out[2:], **options)


def model_of(train, model="lognormal-normal", covariates=None, **options):
    """It has three latents and a linear decoder, unless `options` say otherwise."""
    return ea.build(model, data_of(train, covariates), **{"latents": 3, "network": "dense", "hidden": (4,)} | options)


def frozen_model_of(*arguments, **options):
    return model_of(*arguments, **options).requires_grad_(False)


def overriding(method):
    """A subclass whose own method only calls ours."""
    return type("Own", (ea.EAVAE,), {method: lambda self, *given: getattr(ea.EAVAE, method)(self, *given)})


def assert_close(found, expected, rtol=1e-4, atol=1e-5):
    """In float64, with `expected` broadcast, and whether they are tensors, arrays or numbers."""
    found, expected = (torch.as_tensor(each, dtype=torch.float64).detach() for each in (found, expected))
    torch.testing.assert_close(found, expected.expand_as(found), rtol=rtol, atol=atol)
