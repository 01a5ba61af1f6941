"""Run under torchrun: each process's summed gradient must be that of one process on the whole batch."""

import torch
from helpers import random_data
from pyro.infer import TraceMeanField_ELBO
from pyro.poutine.messenger import Messenger

import pyro_eavae as ea
from pyro_eavae.observations import Observations
from pyro_eavae.training import distributed
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.step import TrainingStep

data = random_data()
vae = ea.build("lognormal-normal", data, network="dense", likelihood="normal")
x, noise = data.train[:7], torch.randn(7, vae.architecture.latents, generator=torch.Generator().manual_seed(0))


class NoiseByImage(Messenger):
    """Ties each image's noise to the image, whichever process gets it."""

    def __init__(self, rows):
        super().__init__()
        self.noise = noise[rows]

    def _pyro_sample(self, site):
        if site["name"] in ("s", "z") and site["value"] is None:
            base = site["fn"].base_dist
            is_scale = site["name"] == "s"
            value = base.loc + base.scale * (self.noise[:, 0] if is_scale else self.noise[:, 1:])
            site["value"] = value.exp() if is_scale else value


with NoiseByImage(torch.arange(7)):
    loss = TraceMeanField_ELBO().differentiable_loss(vae.model, vae.guide, x, 0.5, 2.0) / 7
expected = [loss.detach(), *torch.autograd.grad(loss, list(vae.parameters()))]

with distributed.process_group(torch.device("cpu")):
    rows = distributed.shard(torch.arange(7))
    assert len(rows) in (3, 4)
    with NoiseByImage(rows):
        step = TrainingStep(vae, make_plan(vae, data, tuned=False, fading=0, clip_norm=1e12), Observations(x[rows]))
        step.prepare(Observations(x[rows]))
        loss = step(Observations(x[rows]), torch.tensor([0.5, 2.0, 1 / 7, 1]), rate=0.0)
    gradients = [10 * step.state[f"{name}/exp_avg"] for name in step.weights]  # Adam's first moment is a tenth of each
    torch.testing.assert_close([loss, *gradients], expected, rtol=1e-4, atol=1e-4)
    print("gradients match")
