"""What must be known about a user's modules, and about a `model` and `guide`, before they are trained."""

import math
import random
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from pyro.infer.enum import get_importance_trace
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.devices import seeded
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.infer.elbo import closed_form_kl
from pyro_eavae.infer.protocol import Node, Nodes, Program, evaluating
from pyro_eavae.infer.sites import Site, read_sites, sample_nodes, trace_pair
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.decoders import takes_covariates
from pyro_eavae.models.params import try_part, weights_behind
from pyro_eavae.models.prior_parts import ModulePrior
from pyro_eavae.observations import Observations

Result = TypeVar("Result")
TRIAL_SIZE = 3
TRIAL_BATCH = 7  # for a module: no image has this many channels or so few rows, so a mixed-up dimension shows
STATE_TRIALS = 8


def check_decoder(decoder: Any, settings: Architecture) -> None:
    expected = f"The decoder must map z (N, {settings.units}) to {settings.batch_in_words}"
    if settings.scale_count:
        expected += f", since latents={settings.latents} counts the scale"
    output = _try_module(decoder, (settings.units,), settings, expected)
    if not isinstance(output, Tensor) or output.shape != (TRIAL_BATCH, *settings.shape):
        raise _wrong_result(expected, output)


def check_likelihood(likelihood: Any, settings: Architecture) -> None:
    expected = (
        f"The likelihood must map a signal, shaped as {settings.batch_in_words}, to a Distribution of single "
        "pixels or values, with that batch shape and no to_event"
    )
    found = _try_module(likelihood, settings.shape, settings, expected)
    if not isinstance(found, Distribution) or found.event_shape or found.batch_shape != (TRIAL_BATCH, *settings.shape):
        raise _wrong_result(expected, found)


def count_features(encoder: Any, settings: Architecture) -> int:
    expected = f"The encoder must map {settings.batch_in_words} to features (N, F)"
    features = _try_module(encoder, settings.shape, settings, expected)
    if not isinstance(features, Tensor) or features.shape[:-1] != (TRIAL_BATCH,):
        raise _wrong_result(expected, features)
    return features.shape[1]


def _try_module(module: Any, shape: tuple[int, ...], settings: Architecture, expected: str) -> Any:
    if not isinstance(module, nn.Module):
        raise UsageError(f"{expected}, and be an instance of nn.Module. This is {module!r:.60}.")
    example = [torch.zeros(TRIAL_BATCH, *shape)]
    if settings.covariates and takes_covariates(module):
        classes, numbers = torch.zeros(TRIAL_BATCH).long(), torch.zeros(TRIAL_BATCH, settings.covariates)
        example.append(classes if settings.has_classes else numbers)
    with evaluating(module), seeded(0):
        return try_part(module, f"{expected}. For N = {TRIAL_BATCH} it failed", *example)


def _wrong_result(expected: str, result: Any) -> UsageError:
    found = f"a tensor {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
    if isinstance(result, Distribution):
        found = f"batch shape {tuple(result.batch_shape)} and event shape {tuple(result.event_shape)}"
    return UsageError(f"{expected}. For N = {TRIAL_BATCH} it gave {found}.")


def try_program(vae: Any, sample: Observations) -> None:
    """Run a new program once, to make its `pyro.param` weights and to check it.

    A hierarchical prior brings a guide for its own sites, unless the program's guide samples them.
    """
    batch = sample[:TRIAL_SIZE]
    modules = [prior for prior in vae.parts.priors.values() if isinstance(prior, ModulePrior)]
    for prior in modules:
        prior.is_guided_elsewhere = True
    _, guide = try_user_code(lambda: _nodes(vae, batch))
    for prior in modules:
        prior.is_guided_elsewhere = any(site["name"] in guide for site in prior.sites)
    if vae.parts.has_user_code:
        check_program(vae, batch)
    if sites := " and ".join(sampled_kl_sites(vae, batch)):
        warn(f"The KL of {sites} has no closed form for this prior and guide, so it is sampled. That only adds noise.")


def check_program(vae: Any, batch: Observations, enumerates: bool = True) -> None:
    """Pyro's own checks of shapes and supports, and that every latent has a guide and every weight is the model's."""
    arguments = ("flat", float("inf"), vae.model, vae.guide, (batch.values,), batch.keywords)
    with evaluating(vae), seeded(0), pyro.validation_enabled(True), warnings.catch_warnings(action="ignore"):
        traces = try_user_code(lambda: get_importance_trace(*arguments))
    model, guide = map(sample_nodes, traces)
    for name, node in model.items():
        if not (node["is_observed"] or name in guide or (enumerates and node["infer"].get("enumerate"))):
            raise UsageError(
                f"The model samples {name!r}, and the guide does not. Sample it there too or, if it is discrete, "
                "mark it for enumeration and pass loss=TraceEnum_ELBO(...)."
            )
    for name, node in guide.items():
        if not (name in model or node["infer"].get("is_auxiliary")):
            raise UsageError(f"The guide samples {name!r}, and the model does not.")
    sites = read_sites(vae)
    if missing := [name for name in ("z", "x") if name not in sites or not sites[name].is_local]:
        raise UsageError(f"The model needs the site {missing[0]!r}, inside a plate of the batch's size.")
    _check_sizes(vae.architecture, sites)
    owned = set(map(id, vae.parameters()))
    for weight in weights_behind([node["unscaled_log_prob"] for node in (*model.values(), *guide.values())]):
        if id(weight) not in owned:
            raise UsageError(
                f"The program uses a weight of shape {tuple(weight.shape)} that the model does not own, so it would be "
                "neither trained nor saved. Make it, or its module, an attribute of the model or of one of its parts."
            )


def _check_sizes(settings: Architecture, sites: dict[str, Site]) -> None:
    sizes = {name: site.size for name, site in sites.items()}
    if sizes["z"] != settings.units:
        raise UsageError(
            f"The site 'z' must have {settings.units} numbers for each observation, and it has {sizes['z']}. "
            f"Pass latents={sizes['z'] + settings.scale_count}, or use self.architecture.units."
        )
    if sizes["x"] != math.prod(settings.shape):
        raise UsageError(f"The site 'x' has {sizes['x']} numbers for each observation of shape {settings.shape}.")
    if "s" in sites and not sites["s"].is_local:
        raise UsageError("The site 's' is each observation's scale. Sample it inside a plate of the batch's size.")


def sampled_kl_sites(vae: Program, batch: Observations) -> list[str]:
    """The sites whose KL has no closed form. Pyro samples those without a word."""
    model, guide = _nodes(vae, batch)
    shared = [name for name in guide if name in model]
    return [name for name in shared if closed_form_kl(guide[name]["fn"], model[name]["fn"]) is None]


def why_not_mean_field(vae: Program, batch: Observations) -> str | None:
    """Why `TraceMeanField_ELBO` might give this program a wrong gradient, if it might."""
    model, guide = _nodes(vae, batch)
    for name, node in guide.items():
        if not node["fn"].has_rsample:
            return f"the guide of {name!r} is not reparameterised"
    # Pyro's own rule. With another order, each of two sites might depend on the other on one side.
    if (order := [name for name in model if name in guide]) != [name for name in guide if name in model]:
        return f"the guide does not sample its sites in the model's order, which is {', '.join(order)}"
    return None


def global_sites_counted_per_batch(vae: Program, batch: Observations) -> list[str]:
    """Global latents whose weight does not follow the batch's size, and so count once in every batch."""
    sites, small, large = read_sites(vae), _nodes(vae, batch[[0]])[1], _nodes(vae, batch[[0, 0]])[1]
    if any(frame.full_size != frame.size for frame in small["z"]["cond_indep_stack"]):  # Pyro's own subsampling
        return []
    return [name for name in small if not sites[name].is_local and _has_same_scale(small[name], large[name])]


def sites_that_ignore_beta(vae: Program, batch: Observations) -> dict[str, str]:
    """For each of z and s that β does not reach on both sides, the side that ignores it, or the site that does."""
    ignoring: dict[str, str] = {}
    model, guide = _nodes(vae, batch)
    if enumerated := [name for name, node in model.items() if node["infer"].get("enumerate") and name not in guide]:
        # Pyro sums such a site out only if it has the same weight as all the sites that depend on it.
        loss = TraceEnum_ELBO(max_plate_nesting=max(len(node["fn"].batch_shape) for node in model.values())).loss
        for name, betas in (("z", (2.0, 1.0)), ("s", (1.0, 2.0))):
            try:
                with evaluating(vae), seeded(0):
                    loss(vae.model, vae.guide, batch.values, *betas, **batch.keywords)
            except ValueError:
                ignoring[name] = f"enumeration of {enumerated[0]!r}"
    for side, plain, weighted in zip(("model", "guide"), _nodes(vae, batch), _nodes(vae, batch, 2.0)):
        sites = [name for name in ("z", "s") if name in plain]
        ignoring |= {name: side for name in sites if _has_same_scale(plain[name], weighted[name])}
    return ignoring


def _has_same_scale(first: Node, second: Node) -> bool:
    return torch.equal(torch.as_tensor(first["scale"]), torch.as_tensor(second["scale"]))


def guide_only_weights(vae: Program, batch: Observations) -> list[Tensor]:
    """The weights on which the model's own density does not depend."""
    with evaluating(vae), seeded(0), torch.enable_grad():
        model = sample_nodes(poutine.trace(vae.model).get_trace(batch.values, **batch.keywords))
        generative = set(map(id, weights_behind([node["fn"].log_prob(node["value"]) for node in model.values()])))
    sites = read_sites(vae)
    for name, node in _nodes(vae, batch)[1].items():
        if not sites[name].is_local:  # what the data set says about a global latent is part of what was learned
            generative |= set(map(id, weights_behind([node["fn"].log_prob(node["value"])])))
    return [weight for weight in vae.parameters() if weight.requires_grad and id(weight) not in generative]


def keeps_state_in_python(vae: Any, batch: Observations) -> bool:
    """Whether running the program draws from Python's or NumPy's generator, or changes a plain attribute.

    Assigning a new tensor to a buffer counts as such a change. Updating it in place does not.
    """
    # Other threads share those generators, and a Dask worker's draw from them now and then. A program that keeps state
    # changes it on every pass, so the passes are repeated, and kept short.
    return all(_changes_state(vae, batch[:TRIAL_SIZE]) for _ in range(STATE_TRIALS))


def _changes_state(vae: Any, batch: Observations) -> bool:
    """Run the guide and the model once, and put the buffers' values back."""
    buffers = {name: (buffer, buffer.clone()) for name, buffer in vae.named_buffers()}
    before = _python_state(vae)
    with seeded(0), torch.no_grad(), pyro.validation_enabled(False), poutine.block():
        trace_pair(vae, batch.values, **batch.keywords)
        for name, buffer in vae.named_buffers():
            buffer.copy_(buffers[name][1] if name in buffers else buffer)
    return _python_state(vae) != before


def _python_state(vae: Any) -> list[Any]:
    _, key, *position = np.random.get_state()
    holders = (*vae.modules(), *dict.fromkeys(map(type, vae.modules())))
    attributes = [value for holder in holders for value in vars(holder).values()]
    numbers = [value for value in attributes if isinstance(value, int | float)]
    generators = [repr(value.bit_generator.state) for value in attributes if isinstance(value, np.random.Generator)]
    return [random.getstate(), np.asarray(key).tobytes(), position, numbers, generators, list(map(id, vae.buffers()))]


def _nodes(vae: Program, batch: Observations, beta: float = 1.0) -> tuple[Nodes, Nodes]:
    """The sites of the model and of the guide, which are passed both βs as training passes them."""
    with evaluating(vae), seeded(0), torch.enable_grad():
        model, guide = trace_pair(vae, batch.values, beta, beta, **batch.keywords)
    return sample_nodes(model), sample_nodes(guide)


def try_user_code(run: Callable[[], Result], subject: str = "The model and guide") -> Result:
    try:
        return run()
    except EavaeError:
        raise
    except Exception as error:  # a user's code can fail in any way
        advice = " They take the arguments (self, x, *args, **kwargs)." if "positional argument" in str(error) else ""
        raise UsageError(f"{subject} failed on a batch of the training data: {error}.{advice}") from error
