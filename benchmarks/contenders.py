"""Ways to take a training step. Each returns a function that takes `STEPS` of them."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from torch import Tensor
from torch.distributions import kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode

from pyro_eavae.devices import has_bf16
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.step import Step
from pyro_eavae.training.tuned import TunedGradients

STEPS = 10
RATE = 1e-5
PRODUCTS = {"mm", "addmm", "bmm", "convolution", "convolution_backward"}
Steps = Callable[[], object]


def ours(vae: EAVAE, plan: Plan, x: Tensor) -> Steps:
    """The step as `svi` makes it for this plan."""
    step, factors = Step(vae, plan, x), x.new_tensor([1, 1, 1 / len(x), 1])
    return lambda: [step(x, factors, RATE) for _ in range(STEPS)]


def stock_pyro(vae: EAVAE, _plan: Plan, x: Tensor) -> Steps:
    svi = SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": RATE}), TraceMeanField_ELBO())
    return lambda: [svi.step(x) for _ in range(STEPS)]


def plain_torch(vae: EAVAE, _plan: Plan, x: Tensor) -> Steps:
    """An eager loop on the same networks, without Pyro's handlers."""
    optimiser = torch.optim.Adam(vae.parameters(), RATE)

    def step() -> None:
        encoding = vae.encode(x)
        q_s = vae.s_guide(encoding)
        assert q_s is not None and vae.scale_prior is not None
        s = q_s.rsample()
        q_z = vae.z_guide(encoding, s)
        kl = kl_divergence(q_s, vae.scale_prior) + kl_divergence(q_z, vae.z_prior())
        optimiser.zero_grad()
        (kl - vae.x_given(q_z.rsample(), s).log_prob(x)).mean().backward()
        optimiser.step()

    return lambda: [step() for _ in range(STEPS)]  # type: ignore[func-returns-value]


def pythae(vae: EAVAE, _plan: Plan, x: Tensor) -> Steps:
    """pythae's trainer and VAE around the same networks. It has no s, so it does slightly less."""
    from pythae.data.datasets import BaseDataset
    from pythae.models import VAE, VAEConfig
    from pythae.models.base.base_utils import ModelOutput
    from pythae.models.nn import BaseDecoder, BaseEncoder
    from pythae.trainers import BaseTrainer, BaseTrainerConfig

    class Encoder(BaseEncoder):
        def forward(self, x: Tensor) -> ModelOutput:
            guide = self.network(x).z(None)
            return ModelOutput(embedding=guide.mean, log_covariance=2 * guide.stddev.log())

    class Decoder(BaseDecoder):
        def forward(self, z: Tensor) -> ModelOutput:
            return ModelOutput(reconstruction=self.network(z).sigmoid())

    encoder, decoder = Encoder(), Decoder()
    encoder.network, decoder.network = vae.encoder, vae.decoder
    settings = VAEConfig(input_dim=x.shape[1:], latent_dim=vae.architecture.units, reconstruction_loss="bce")
    images = x.cpu().repeat(STEPS, 1, 1, 1)
    with tempfile.TemporaryDirectory() as folder:
        training = BaseTrainerConfig(
            folder, per_device_train_batch_size=len(x), learning_rate=RATE, no_cuda=not x.is_cuda
        )
        trainer = BaseTrainer(
            VAE(settings, encoder, decoder), BaseDataset(images, torch.zeros(len(images))), None, training
        )
        trainer.prepare_training()

    def epoch() -> None:
        with contextlib.redirect_stderr(io.StringIO()):
            trainer.train_step(1)

    return epoch


def floor(vae: EAVAE, _plan: Plan, x: Tensor) -> Steps:
    """Only the matrix products and convolutions of our step, forward and backward, in its precision."""
    calls: list[tuple[Any, Any]] = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
            if function.overloadpacket.__name__ in PRODUCTS:
                calls.append((function, [value.detach() if torch.is_tensor(value) else value for value in arguments]))
            return function(*arguments, **options or {})

    gradients = TunedGradients(Objective(vae, x), x, has_bf16(x.device), compiled=False)
    with Recorder():
        gradients.eager(x, x.new_ones(4))

    def products() -> None:
        for function, arguments in STEPS * calls:
            function(*arguments)

    return products
