"""Which parts of a model are a user's code, and so cannot be made again from its settings."""

from typing import TYPE_CHECKING

from torch import nn

from pyro_eavae.models.architecture import OWN

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE

PACKAGE = __name__.partition(".")[0]


def own_parts(vae: "EAVAE") -> dict[str, str]:
    """Each one's class, by the argument of `build` that gives it. A part that was replaced afterwards counts too."""
    settings, parts = vae.architecture, {}
    is_patched = any(callable(value) and hasattr(type(vae), name) for name, value in vars(vae).items())
    if is_patched or not _is_ours(vae):
        parts["model_class"] = type(vae).__name__
    for argument, site in (("scale_prior", "s"), ("latent_prior", "z")):
        prior = vae.priors.get(site)
        if prior and (prior.spec.own or prior.spec != getattr(settings, argument)):
            parts[argument] = str(prior.spec)
    declared = {
        "likelihood": settings.likelihood == OWN,
        "decoder": settings.own_decoder,
        "encoder": settings.encoder == OWN,
    }
    for argument, is_declared in declared.items():
        part = getattr(vae, argument)
        if is_declared or _outline(part) != vae.outlines[argument]:
            parts[argument] = type(part.layers[0] if argument == "encoder" and is_declared else part).__name__
    return parts


def outlines(vae: "EAVAE") -> dict[str, list[str]]:
    return {argument: _outline(getattr(vae, argument)) for argument in ("likelihood", "decoder", "encoder")}


def _outline(part: nn.Module) -> list[str]:
    return [f"{type(module).__module__}.{type(module).__name__}" for module in part.modules()]


def _is_ours(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] == PACKAGE
