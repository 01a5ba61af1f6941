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
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.observations import Observations
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.step import TrainingStep

STEPS = 10
RATE = 1e-5
PARTICLES = 50  # to tell whether a peer's model is ours
PRODUCTS = {"mm", "addmm", "bmm", "convolution", "convolution_backward"}
Steps = Callable[[], object]


def ours(vae: EAVAE, plan: Plan, x: Tensor) -> Steps:
    """The step as `svi` makes it for this plan."""
    batch, coefficients = Observations(x), x.new_tensor([1, 1, 1 / len(x), 1])
    step = TrainingStep(vae, plan, batch)
    step.prepare(batch)
    return lambda: [step(batch, coefficients, RATE) for _ in range(STEPS)]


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


def numpyro(vae: EAVAE, _plan: Plan, x: Tensor) -> Steps:
    """The mean-field `gamma-laplace` of patches in NumPyro, from the same weights, jitted and scanned."""
    import jax
    import jax.numpy as jnp
    import numpyro
    from jax.nn import softplus
    from numpyro import distributions as dist

    weights = {name: jnp.array(weight.detach().cpu().numpy()) for name, weight in vae.named_parameters()}
    s_prior, z_prior, sigma = vae.queries.prior_of("s"), vae.queries.prior_of("z"), vae.queries.noise_level
    shape, rate, z_scale = float(s_prior.concentration), float(s_prior.rate), float(z_prior.scale)  # type: ignore[attr-defined]

    def linear(name: str, inputs: Any) -> Any:
        weight, bias = (numpyro.param(f"{name}.{part}", weights[f"{name}.{part}"]) for part in ("weight", "bias"))
        return inputs @ weight.T + bias

    def model(x: Any) -> None:
        with numpyro.plate("images", len(x)):
            s = numpyro.sample("s", dist.Gamma(shape, rate))
            z = numpyro.sample("z", dist.Laplace(0.0, z_scale).expand([vae.architecture.units]).to_event(1))
            mean = vae.architecture.background + s[:, None] * linear("decoder", z)
            numpyro.sample("x", dist.Normal(mean, sigma).to_event(1), obs=x)

    def guide(x: Any) -> None:
        features = softplus(linear("encoder.layers.1.0", softplus(linear("encoder.layers.0.0", x))))
        z_mean, z_raw = jnp.split(linear("encoder.z_head", features), 2, -1)
        log_mean, s_raw = linear("encoder.s_head", features).T
        s_shape = (jnp.minimum(softplus(s_raw) + 1e-4, 1.5) + 0.003) ** -2
        with numpyro.plate("images", len(x)):
            numpyro.sample("s", dist.Gamma(s_shape, s_shape * jnp.exp(-log_mean)))
            numpyro.sample("z", dist.Laplace(z_mean, (softplus(z_raw) + 1e-4) * 0.5**0.5).to_event(1))

    svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(RATE), numpyro.infer.TraceMeanField_ELBO())
    batch = jnp.array(x.flatten(1).cpu().numpy())
    state = svi.init(jax.random.PRNGKey(0), batch)
    scan = jax.jit(lambda state, batches: jax.lax.scan(svi.update, state, batches))
    batches = jnp.stack(STEPS * [batch])
    theirs = float(numpyro.infer.TraceMeanField_ELBO(PARTICLES).loss(state.rng_key, weights, model, guide, batch))
    expected = TraceMeanField_ELBO(PARTICLES).loss(vae.model, vae.guide, x)
    if abs(theirs / expected - 1) > 0.03:
        raise SystemExit(f"NumPyro's model is not ours: its loss is {theirs:.0f}, and ours {expected:.0f}.")
    return lambda: jax.block_until_ready(scan(state, batches))


def floor(vae: EAVAE, _plan: Plan, x: Tensor) -> Steps:
    """Only the matrix products and convolutions of our step, forward and backward, in its precision."""
    calls: list[tuple[Any, Any]] = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
            if function.overloadpacket.__name__ in PRODUCTS:
                calls.append((function, [value.detach() if torch.is_tensor(value) else value for value in arguments]))
            return function(*arguments, **options or {})

    objective = Objective(vae, Observations(x), bf16=has_bf16(x.device))
    with Recorder():
        objective(Observations(x), x.new_ones(4))

    def products() -> None:
        for function, arguments in STEPS * calls:
            function(*arguments)

    return products
