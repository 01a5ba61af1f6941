"""The model that a run was trained in: made from its settings, or passed again by its user."""

from pyro_eavae.devices import seeded
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.encoders import Generative
from pyro_eavae.models.families import TILTED
from pyro_eavae.models.own_parts import outlines, own_parts
from pyro_eavae.models.parts import ENCODERS
from pyro_eavae.models.prior_parts import PriorLike
from pyro_eavae.models.priors import PriorSpec
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.runs.manifest import Manifest


def recreate(manifest: Manifest, scale_prior: PriorLike | None = None, latent_prior: PriorLike | None = None) -> EAVAE:
    """The untrained model that saved settings describe. Of a user's parts, only priors can be handed to it."""
    architecture, passed = manifest.architecture, {"scale_prior": scale_prior, "latent_prior": latent_prior}
    if missing := {part: name for part, name in manifest.own_code().items() if passed.get(part) is None}:
        parts = "; ".join(f"its {part} is your own class, {name}" for part, name in missing.items())
        arguments = ", ".join(f"{part}=..." for part in manifest.own_code())
        raise EavaeError(
            f"The run needs code that it does not store: {parts}. Pass it again, in Python: "
            f"load(path, into=build({architecture.model!r}, data, {arguments}))."
        )
    scale, latent = (_prior(manifest, argument, prior) for argument, prior in passed.items())
    assert latent is not None
    with seeded(manifest.plan.seed):
        return EAVAE(architecture, scale, latent)


def check_same_model(manifest: Manifest, vae: EAVAE, has_witness: bool) -> None:
    """Refuse a model that the settings alone show to be another. The witness among the weights checks its code."""
    if manifest.format_version == 1:
        take_first_release_guide(vae, manifest.architecture)
    saved, passed = dict(manifest.architecture), dict(vae.architecture)
    if others := [f"{key} is {saved[key]}, not {passed[key]}" for key in saved if saved[key] != passed[key]]:
        raise UsageError(f"The run was trained in another model: its {'; its '.join(others[:3])}.")
    parts = own_parts(vae)
    differing = parts.keys() ^ manifest.own_parts.keys()
    if not has_witness:  # the classes' names are all there is to go by
        differing |= {part for part, _ in parts.items() ^ manifest.own_parts.items()}
    if manifest.format_version > 1 and differing:
        part = min(differing)
        was = f"your own class, {manifest.own_parts[part]}" if part in manifest.own_parts else "a built-in one"
        raise UsageError(f"The run was trained in another model: its {part} was {was}.")
    _warn_if_unverifiable(manifest)


def take_first_release_guide(vae: EAVAE, saved: Architecture) -> None:
    """A call that made a run of format 1 now gives a newer guide by default. That run keeps the one it has."""
    older: dict[str, object] = {"reads_contrast": False} if vae.architecture.reads_contrast else {}
    if vae.architecture.latent_guide == TILTED and saved.latent_guide == "laplace":
        older["latent_guide"] = saved.latent_guide
    if older and vae.architecture.encoder == saved.encoder:
        vae.architecture = vae.architecture.model_copy(update=older)
        generative = Generative(vae.scale, vae.latent, vae.decoder, vae.pixels)
        with seeded(0):
            vae.encoder = ENCODERS[saved.encoder](vae.architecture, generative).to(vae.device)
        vae.outlines["encoder"] = outlines(vae)["encoder"]


def _prior(manifest: Manifest, argument: str, passed: PriorLike | None) -> PriorLike | None:
    saved: PriorSpec | None = getattr(manifest.architecture, argument)
    if saved is None or passed is None:
        return None if saved is None else saved.create()
    was_replaced = manifest.own_parts.get(argument, str(saved)) != str(saved)
    if PriorSpec.of(passed) != saved and not was_replaced:
        raise UsageError(f"The run was trained with {argument} {saved}, not {PriorSpec.of(passed)}.")
    _warn_if_unverifiable(manifest)
    return passed


def _warn_if_unverifiable(manifest: Manifest) -> None:
    priors = (manifest.architecture.scale_prior, manifest.architecture.latent_prior)
    for prior in priors if manifest.format_version == 1 else ():
        if prior and prior.own and not prior.parameters:
            warn(
                f"This older run recorded only the name of its prior, {prior}. Make sure that you passed the same one."
            )
