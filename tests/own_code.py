"""Parts and programs as a Pyro user would write them, for images (1, 5, 6) and four latents."""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn
from torch.distributions import constraints
from torch.nn.functional import softplus

import pyro_eavae as ea

SHAPE, PIXELS, UNITS = (1, 5, 6), 30, 3


def images(count=160):
    generator = torch.Generator().manual_seed(0)
    z, filters, noise = (torch.randn(*size, generator=generator) for size in ((count, 2), (2, PIXELS), (count, PIXELS)))
    x = (0.5 + 0.1 * z @ filters + 0.05 * noise).clamp(0, 1).reshape(-1, *SHAPE)
    return ea.Data(x[:-80], x[-80:-40], x[-40:])


def build(data, model="lognormal-normal", **options):
    return ea.build(model, data, **{"latents": UNITS + 1, "network": "dense", "hidden": (8,)} | options)


def mixture(centre=1.0):
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(torch.tensor([-centre, centre]), 0.7))


class CorrelatedPrior(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.full((UNITS, 1), 0.3))

    def forward(self):
        return dist.LowRankMultivariateNormal(torch.zeros(UNITS), self.factor, torch.ones(UNITS))


class HierarchicalPrior(nn.Module):
    def forward(self):
        return dist.LogNormal(0.0, pyro.sample("spread", dist.Gamma(4.0, 4.0)))


class PyroPrior(PyroModule):
    def __init__(self):
        super().__init__()
        self.shape = PyroParam(torch.tensor(2.0), constraints.positive)
        self.rate = PyroSample(dist.LogNormal(0.0, 0.3))

    def forward(self):
        return dist.Gamma(self.shape, self.rate)


class StudentPixels(nn.Module):
    def __init__(self, degrees=3.0):
        super().__init__()
        self.degrees, self.log_scale = degrees, nn.Parameter(torch.full(SHAPE, -2.0))

    def forward(self, signal):
        return dist.StudentT(self.degrees, signal + 0.5, self.log_scale.exp())


class ParamPixels(nn.Module):
    def forward(self, signal):
        return dist.Normal(signal + pyro.param("level", torch.tensor(0.4), constraint=constraints.unit_interval), 0.2)


def decoder(activation=nn.Tanh):
    layers = nn.Linear(UNITS, 8), nn.BatchNorm1d(8), activation(), nn.Dropout(0.2), nn.Linear(8, PIXELS)
    return nn.Sequential(*layers, nn.Unflatten(1, SHAPE))


def features():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Dropout(0.3), nn.Flatten())


class LaplaceImages(ea.EAVAE):
    def x_given(self, z, s):
        return dist.Laplace(super().x_given(z, s).mean, 0.1).to_event(3)


class ExtraLocal(ea.EAVAE):
    def model(self, x, *args, **kwargs):
        super().model(x, *args, **kwargs)
        with pyro.plate("images", len(x)):
            pyro.sample("extra", dist.Normal(0.0, 1.0))

    def guide(self, x, *args, **kwargs):
        super().guide(x, *args, **kwargs)
        with pyro.plate("images", len(x)):
            pyro.sample("extra", dist.Normal(pyro.param("gain", torch.tensor(3.0)) * x.mean((1, 2, 3)), 0.3))


class Masked(ea.EAVAE):
    def model(self, x, *args, **kwargs):
        with poutine.mask(mask=x[:, 0, 0, 0] < 0.6):
            super().model(x, *args, **kwargs)

    def guide(self, x, *args, **kwargs):
        with poutine.mask(mask=x[:, 0, 0, 0] < 0.6):
            super().guide(x, *args, **kwargs)


class Scaled(ea.EAVAE):
    def model(self, x, *args, **kwargs):
        with poutine.scale(scale=0.5):
            super().model(x, *args, **kwargs)

    def guide(self, x, *args, **kwargs):
        with poutine.scale(scale=0.5):
            super().guide(x, *args, **kwargs)


class GlobalNoise(ea.EAVAE):
    """It uses our networks, but neither of our programs, and knows nothing of masks."""

    def model(self, x, *args, **kwargs):
        with self.once_per_data_set(x):
            noise = pyro.sample("noise", dist.LogNormal(-2.0, 1.0))
        with pyro.plate("data", len(x)):
            s, z = pyro.sample("s", self.scale_prior), pyro.sample("z", self.z_prior())
            pyro.sample("x", dist.Normal(self.x_given(z, s).mean, noise).to_event(3), obs=x)

    def guide(self, x, *args, **kwargs):
        spread = pyro.param("spread", torch.tensor(0.1), constraint=constraints.positive)
        with self.once_per_data_set(x):
            pyro.sample("noise", dist.LogNormal(pyro.param("centre", torch.tensor(-1.5)), spread))
        encoding = self.encode(x)
        with pyro.plate("data", len(x)):
            pyro.sample("z", self.z_guide(encoding, pyro.sample("s", self.s_guide(encoding))))


class FromScratch(ea.EAVAE):
    """Its own networks, flat images, and a plate of units."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.up, self.down = nn.Linear(UNITS, PIXELS), nn.Linear(PIXELS, 2 * UNITS + 1)

    def model(self, x, *args, **kwargs):
        pyro.module("up", self.up)
        with pyro.plate("batch", len(x), dim=-2):
            s = pyro.sample("s", dist.LogNormal(0.0, 1.0))
            with pyro.plate("units", UNITS, dim=-1):
                z = pyro.sample("z", dist.Normal(0.0, 1.0))
            with pyro.plate("pixels", PIXELS, dim=-1):
                pyro.sample("x", dist.Normal(0.5 + 0.2 * s * self.up(z), 0.2), obs=x.flatten(1))

    def guide(self, x, *args, **kwargs):
        log_s, mean, spread = self.down(x.flatten(1)).split([1, UNITS, UNITS], -1)
        with pyro.plate("batch", len(x), dim=-2):
            pyro.sample("s", dist.LogNormal(log_s, 0.3))
            with pyro.plate("units", UNITS, dim=-1):
                pyro.sample("z", dist.Normal(mean, softplus(spread)))


class Clusters(ea.EAVAE):
    """Each image is dark or bright. The guide leaves that to enumeration."""

    def model(self, x, *args, **kwargs):
        with pyro.plate("images", len(x)):
            is_bright = pyro.sample("is_bright", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            s, z = pyro.sample("s", self.scale_prior), pyro.sample("z", self.z_prior())
            mean = 0.01 * self.x_given(z, s).mean + is_bright[..., None, None, None]
            pyro.sample("x", dist.Normal(mean, 0.2).to_event(3), obs=x)


# The options of `build`, made anew on each call.
OPTIONS = {
    "per-unit prior": lambda: {"latent_prior": dist.Laplace(torch.zeros(UNITS), torch.linspace(0.5, 2, UNITS))},
    "mixture prior": lambda: {"latent_prior": mixture(), "learn_prior": "z"},
    "prior of a parameter": lambda: {"scale_prior": dist.Gamma(nn.Parameter(torch.tensor(2.0)), 1.0)},
    "module prior": lambda: {"latent_prior": CorrelatedPrior()},
    "hierarchical prior": lambda: {"scale_prior": HierarchicalPrior()},
    "PyroModule prior": lambda: {"scale_prior": PyroPrior()},
    "likelihood": lambda: {"likelihood": StudentPixels()},
    "likelihood with pyro.param": lambda: {"likelihood": ParamPixels()},
    "networks": lambda: {"decoder": decoder(), "encoder": features()},
    "x_given": lambda: {"model_class": LaplaceImages},
    "extra local site": lambda: {"model_class": ExtraLocal},
    "mask": lambda: {"model_class": Masked},
    "nested scale": lambda: {"model_class": Scaled},
    "global site": lambda: {"model_class": GlobalNoise},
    "from scratch": lambda: {"model_class": FromScratch},
}
