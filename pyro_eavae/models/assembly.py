"""How a model holds its parts: `vae.parts`.

A part gets in only through `make_parts`, whether it is passed to `build` or assigned later. So whatever reads the part
is made to suit it, and the saved settings describe it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from pyro_eavae.devices import torch_defaults
from pyro_eavae.errors import UsageError
from pyro_eavae.models import validate
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.fingerprint import checksum, outline
from pyro_eavae.models.guides.encoder import Generative
from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.parts import GivenParts, as_likelihood, make_parts
from pyro_eavae.models.prior_parts import Prior


class Built(NamedTuple):
    """What a model was made from, and its parts as they were then. A trained model has no `checksums`."""

    given: GivenParts
    outlines: dict[str, list[Any]]
    checksums: dict[str, int]


class Parts:
    """A view of a model, which keeps nothing of its own."""

    def __init__(self, vae: Any) -> None:
        self.vae = vae

    @property
    def priors(self) -> dict[str, Prior]:
        """The modules that hold the priors, by site."""
        return {site: part for site, part in (("s", self.vae.scale.prior), ("z", self.vae.latent)) if part}

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood module, with the methods of ours even if it is a user's."""
        return as_likelihood(self.vae.likelihood, self.vae.architecture)

    @property
    def generative(self) -> Generative:
        """The parts of the generative model, as an encoder is handed them."""
        return Generative(self.vae.scale, self.vae.latent, self.vae.decoder, self.likelihood, self.vae.regression)

    @property
    def user_classes(self) -> dict[str, str]:
        """The parts that are a user's code, by their arguments of `build`. So is one of ours that the user edited."""
        vae = self.vae
        found = {"model_class": type(vae).__name__} if vae._is_subclass else {}
        priors = {"scale_prior": vae.architecture.scale_prior, "latent_prior": vae.architecture.latent_prior}
        found |= {name: str(spec) for name, spec in priors.items() if spec and spec.own}
        for name, as_built in vae._built.outlines.items():
            chosen, part = getattr(vae._built.given, name), getattr(vae, name)
            if chosen is not None or outline([*part.modules()]) != as_built:
                found[name] = type(part if chosen is None else chosen).__name__
        return found

    @property
    def has_user_code(self) -> bool:
        return bool(self.user_classes)

    @property
    def are_as_built(self) -> bool:
        """Whether nothing has yet trained, loaded or set the networks' weights."""
        return self._is_as_built("decoder") and self._is_as_built("encoder")

    def _is_as_built(self, name: str) -> bool:
        return self.vae._built.checksums.get(name) == checksum(getattr(self.vae, name))

    def mark_trained(self) -> None:
        """From now on no part can be assigned, and the model keeps no sample of the data."""
        self.vae._built = Built(self.vae._built.given._replace(sample=None), self.vae._built.outlines, {})

    def assign(self, name: str, part: Any) -> None:
        if self.vae._built.given.sample is None or not self._is_as_built("encoder"):
            raise UsageError(
                f"Another {name} needs another encoder, so it can be assigned only between build and training. Make a "
                f"new model with build(..., {name}=...). To keep the filters, copy the decoder's state_dict into it."
            )
        if name == "likelihood" and self.vae.architecture.has_gain:
            raise UsageError(
                "This model's s is a gain on the rate of counts, and its encoder was chosen for that. Make a new model "
                "with build(..., likelihood=...)."
            )
        updates, changes = {}, {name: part}
        if name == "likelihood":  # `build` sets these two only for likelihoods of ours
            updates["learns_named_scale"] = False
            if self._is_as_built("decoder"):
                updates["is_smooth"], changes["decoder"] = False, self.vae._built.given.decoder
        self.rebuild(self.vae.architecture.model_copy(update=updates), **changes)

    @torch_defaults()
    def rebuild(self, settings: Architecture, **changes: Any) -> None:
        """Make the encoder anew, for other settings or parts. If they are refused, the model stays as it was."""
        vae, given = self.vae, self.vae._built.given._replace(**changes)
        before, template = vars(vae) | {"_modules": dict(vae._modules)}, next(vae.parameters()).detach().clone()
        try:
            vae.to("cpu", torch.float32)  # as new parts are
            self.put_in(settings, given, kept={"likelihood", "decoder"} - changes.keys())
            if given.sample is not None:
                validate.try_program(vae, given.sample)
        except UsageError:
            vars(vae).update(before)
            raise
        finally:
            vae.to(template)

    def put_in(self, settings: Architecture, given: GivenParts, kept: Collection[str] = ()) -> None:
        """The parts that are named in `kept` stay as they are, with any weights that were set in them."""
        vae = self.vae
        vae._built = None  # which lets the assignments below through
        vae.architecture, parts, encoder = make_parts(settings, given)
        likelihood = parts.likelihood if given.likelihood is None else given.likelihood
        made = {"likelihood": likelihood, "encoder": encoder, "decoder": parts.decoder}
        for name in (name for name in made if name not in kept):
            setattr(vae, name, made[name])
        vae.scale, vae.latent, vae.regression = parts.scale, parts.latent_prior, parts.regression
        # A chosen prior is remembered as the module that now holds it, so that it is not made a second time.
        scale_prior = None if given.scale_prior is None else vae.scale.prior
        latent_prior = None if given.latent_prior is None else vae.latent
        vae._built = Built(
            given._replace(scale_prior=scale_prior, latent_prior=latent_prior),
            {name: outline([*part.modules()]) for name, part in made.items()},
            {name: checksum(made[name]) for name in ("encoder", "decoder")},
        )
