"""A prior as a part of a model: a module that returns the distribution, whether that is fixed, learned or a user's."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to, constraints, transform_to

from pyro_eavae.devices import new_tensors_on
from pyro_eavae.distributions.helpers import DRAWS_FOR_A_MEDIAN, arguments_of, map_tensors, requires_grad, tensors_of
from pyro_eavae.distributions.summaries import prior_centre, prior_variance
from pyro_eavae.errors import UsageError
from pyro_eavae.models.params import try_part
from pyro_eavae.models.priors import PriorSpec

PriorLike = Distribution | nn.Module
FIRST_HYPER_SD = 0.1
FIRST_DIFFERENCE = 0.3  # between several scales' loadings: if they started equal, they would stay so
LARGEST_LOG_GAIN = 20  # early in training a gain can grow so large that its square overflows float32


class Prior(nn.Module):
    """Call it for the distribution. `spec` is how it is written down."""

    spec: PriorSpec

    def at_medians(self) -> Distribution:
        """The distribution, with any latents of its own at their guides' medians."""
        return self()

    def of_event(self, size: int) -> Distribution:
        """The distribution of `size` numbers together, whether it describes one number, each of them, or all."""
        prior = self()
        return prior if prior.event_shape else prior.expand([size]).to_event(1)

    def guide(self) -> None:
        """Sample the prior's own latents. Most priors have none."""

    @torch.enable_grad()
    def learned(self) -> dict[str, Tensor]:
        """The distribution's parameters that training moves."""
        return {name: value for name, value in tensors_of(self.at_medians()).items() if value.requires_grad}

    def hyperparameters(self) -> list[nn.Parameter]:
        """A distribution's own parameters, as opposed to a network's. They need a higher learning rate."""
        return list(self.parameters())


class FixedPrior(Prior):
    def __init__(self, distribution: Distribution) -> None:
        super().__init__()
        self.distribution = map_tensors(distribution, torch.clone)

    def forward(self) -> Distribution:
        return self.distribution

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to`."""
        self.distribution = map_tensors(self.distribution, fn)
        return self


class LearnedPrior(Prior):
    """Makes the distribution anew on each call, from weights that are free of its parameters' constraints.

    With `everything`, each parameter is learned. Otherwise only those that the user gave as an `nn.Parameter` are.
    """

    def __init__(self, distribution: Distribution, everything: bool) -> None:
        super().__init__()
        self.family, self.constraints = type(distribution), dict(distribution.arg_constraints)
        self.free, self.users, self.inner = nn.ParameterDict(), nn.ParameterDict(), nn.ModuleDict()
        self.fixed: dict[str, Any] = {}
        for name, value in arguments_of(distribution).items():
            if isinstance(value, Distribution):  # such as the components of a mixture
                self.inner[name] = LearnedPrior(value, everything)
            elif (parameter := _users_parameter(value)) is not None:
                self.users[name] = parameter
            elif requires_grad(value):
                raise _cannot_learn(distribution, f"its {name} was computed from a parameter, and cannot follow it")
            elif everything and isinstance(value, Tensor) and name in self.constraints:
                self.free[name] = nn.Parameter(transform_to(self.constraints[name]).inv(value).clone())
            else:
                self.fixed[name] = value

    def forward(self) -> Distribution:
        arguments = self.fixed | {name: part() for name, part in self.inner.items()}
        arguments |= {name: transform_to(self.constraints[name])(weight) for name, weight in self.free.items()}
        arguments |= {name: _reflected(weight, self.constraints.get(name)) for name, weight in self.users.items()}
        return self.family(**arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.fixed = map_tensors(self.fixed, fn)
        return super()._apply(fn, recurse)


class ModulePrior(Prior):
    """A user's module. Any sites that it samples are global, and each gets a Normal guide in unconstrained space."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.locations, self.log_sds = nn.ParameterList(), nn.ParameterList()
        self.anchor = nn.Buffer(torch.empty(0), persistent=False)  # its device is known even without any weight
        self.sites: list[dict[str, Any]] = []
        self.is_guided_elsewhere = False  # by a subclass's guide, which then samples all of these sites
        expected = "A prior's forward() must take no arguments and return a distribution"
        try_part(module, f"{expected}. That of {type(module).__name__} failed")
        with poutine.block():
            trace = poutine.util.prune_subsample_sites(poutine.trace(self.forward).get_trace())
        for name in trace.stochastic_nodes:
            prior, plates = trace.nodes[name]["fn"], trace.nodes[name]["cond_indep_stack"]
            if not prior.support.is_discrete:
                draws = biject_to(prior.support).inv(prior.sample((DRAWS_FOR_A_MEDIAN,)))
                self.locations.append(nn.Parameter(draws.median(0).values))
                self.log_sds.append(nn.Parameter(torch.full_like(draws[0], FIRST_HYPER_SD).log()))
                self.sites.append({"name": name, "support": prior.support, "event": prior.event_dim, "plates": plates})

    def forward(self) -> Distribution:
        with new_tensors_on(self.anchor.device):
            return with_components_summed(self.module)

    def at_medians(self) -> Distribution:
        medians = {site["name"]: biject_to(site["support"])(free) for site, free in zip(self.sites, self.locations)}
        with poutine.block():
            return poutine.condition(self.forward, medians)()

    def guide(self) -> None:
        if self.is_guided_elsewhere:
            return
        frames = {frame for site in self.sites for frame in site["plates"]}
        plates = {frame.name: pyro.plate(frame.name, frame.size, dim=frame.dim) for frame in frames}
        for site, location, log_sd in zip(self.sites, self.locations, self.log_sds):
            free = dist.Normal(location, log_sd.exp()).to_event(site["event"])
            with ExitStack() as stack:
                for frame in site["plates"]:
                    stack.enter_context(plates[frame.name])
                pyro.sample(site["name"], dist.TransformedDistribution(free, biject_to(site["support"])))

    def learned(self) -> dict[str, Tensor]:
        return {} if self.is_guided_elsewhere else super().learned()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to`, also with the distributions that are given as `PyroSample(...)`."""
        for module in self.module.modules():
            for name, prior in vars(module).get("_pyro_samples", {}).items():
                if isinstance(prior, Distribution):
                    module._pyro_samples[name] = map_tensors(prior, fn)  # type: ignore[operator]
        return super()._apply(fn, recurse)

    def hyperparameters(self) -> list[nn.Parameter]:
        return [*self.module.parameters(recurse=False), *self.locations, *self.log_sds]


def with_components_summed(prior: Callable[[], Any]) -> Any:
    """A prior that draws a component at an enumerated site, as the mixture from which each observation draws."""
    with _AllComponents() as components:
        found = prior()
    if components.weights is None:
        return found
    return dist.MixtureSameFamily(components.weights, found.to_event(len(found.batch_shape) - 1))


class _AllComponents(Messenger):
    """Gives the first enumerated site all its values at once, and hides it from the program."""

    weights: Distribution | None = None

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if message["infer"].get("enumerate") and not message["fn"].shape() and self.weights is None:
            values = message["fn"].enumerate_support()
            self.weights = dist.Categorical(logits=message["fn"].log_prob(values))
            message.update(value=values, done=True, stop=True)


class Scale(nn.Module):
    """The prior of s, and how s reaches the units of z. A plain VAE has no prior, and a `count` of 0.

    The paper has one scale, (N,). With several, s is (N, count), and unit j of a linear decoder has the gain
    Π_k s_k ^ loadings[k, j].
    """

    def __init__(self, prior: Prior | None, count: int, units: int) -> None:
        super().__init__()
        self.prior, self.count = prior, count
        if count > 1:  # together they start as one scale whose logarithm varies as much as the prior's
            self.loadings = nn.Parameter((1 + FIRST_DIFFERENCE * torch.randn(count, units)) / count**0.5)

    def gains(self, s: Tensor | None) -> Tensor | float:
        """What each unit of z is multiplied by, as (..., 1) or (..., units)."""
        if s is None or self.count < 2:
            return 1.0 if s is None else s[..., None]
        with torch.autocast(s.device.type, enabled=False):  # a posterior can be narrower than a bf16 step
            return (s.log() @ self.loadings).clamp(max=LARGEST_LOG_GAIN).exp()

    def overall(self, s: Tensor) -> Tensor:
        """One scale for the whole observation, (...): the geometric mean of the gains."""
        return s if self.count < 2 else (s.log() * self.loadings.mean(1)).sum(-1).exp()


class GaussianApproximation(nn.Module):
    """The Normal with a prior's centre and variance, for an encoder's formulas. If the prior learns, so does this."""

    centre: Tensor
    log_variance: Tensor

    def __init__(self, prior: Prior) -> None:
        super().__init__()
        fixed, learns = prior.at_medians(), bool(list(prior.parameters()))
        for name, value in (("centre", prior_centre(fixed)), ("log_variance", prior_variance(fixed)[0].log())):
            setattr(self, name, nn.Parameter(value.clone()) if learns else nn.Buffer(value.clone(), persistent=False))


def as_part(prior: PriorLike, learn: bool = False) -> Prior:
    """A prior that holds an `nn.Parameter` learns it. With `learn`, all of a distribution's parameters are learned."""
    if isinstance(prior, Prior):
        return prior
    part: Prior | None = ModulePrior(prior) if isinstance(prior, nn.Module) else None
    distribution = prior if part is None else part.at_medians()
    if not isinstance(distribution, dist.torch_distribution.TorchDistributionMixin):
        raise UsageError(
            f"{type(distribution).__name__} cannot be a prior: pass an instance of a class from pyro.distributions, "
            "or a module whose forward() returns one."
        )
    if part is None:
        part = _learned_prior(distribution, learn) if learn or requires_grad(distribution) else FixedPrior(distribution)
    part.spec = PriorSpec.of(prior)
    return part.cpu().float()  # as new networks are, even if it comes from a model on a GPU


def _learned_prior(original: Distribution, everything: bool) -> Prior:
    part = LearnedPrior(original, everything)
    if not list(part.parameters()):
        raise _cannot_learn(original, "it has no parameters")
    values = original.sample((8,))
    try:
        is_same = torch.allclose(part().log_prob(values), original.log_prob(values), rtol=1e-3, atol=1e-3)
    except (TypeError, ValueError, AttributeError):
        is_same = False
    if not is_same:
        raise _cannot_learn(original, "it cannot be made again from its parameters")
    return part


def _users_parameter(value: Any) -> nn.Parameter | None:
    """The parameter that a distribution's argument is, or was broadcast from."""
    if isinstance(value, Tensor) and type(value.grad_fn).__name__ == "ExpandBackward0":
        value = value._base
    return value if isinstance(value, nn.Parameter) and value.requires_grad else None


def _reflected(weight: Tensor, constraint: constraints.Constraint | None) -> Tensor:
    """The user reads this weight, so it keeps its units. A step past its lower bound comes back as in a mirror."""
    bound = getattr(constraint, "lower_bound", None)
    return weight if bound is None else bound + (weight - bound).abs().clamp(min=1e-6)


def _cannot_learn(prior: Distribution, reason: str) -> UsageError:
    return UsageError(
        f"The prior {type(prior).__name__} cannot be learned: {reason}. Pass a module whose forward() returns it."
    )
