"""For each miss of a predictive check: its usual cause, and what to try next."""

from typing import NamedTuple

import xarray as xr

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.checks.predictive import CANNOT_TELL, FITS, TOO_HIGH
from pyro_eavae.checks.statistics import BUILT_IN, FLOOR, KURTOSIS, RESIDUAL
from pyro_eavae.models.vae import EAVAE


class Advice(NamedTuple):
    cause: str
    option: str


class Miss(NamedTuple):
    statistic: str
    is_high: bool
    from_posterior: bool


NONE = Advice("", "")
UNDECIDED = Advice("There are too few replicates, or the statistic is not finite.", "--replicates 200")
OWN = Advice(
    "It is your own statistic, so no usual cause is known.", "mend the other misses, then compare the pictures"
)
MEANS = Advice("The replicates of Bernoulli pixels are means, without the images' fine detail.", "--likelihood normal")
GUIDE = Advice("The guide or the decoder loses part of each image.", "eavae audit; if that passes, more --latents")


def with_advice(result: xr.Dataset, vae: EAVAE, from_posterior: bool) -> xr.Dataset:
    """A result of `predictive_check`, with a `cause` and an `advice` for each statistic that does not fit."""
    noise_is_too_strong = vae.noise_level > float(result["observed_floor"])
    advice = []
    for statistic, verdict in zip(result["statistic"].values.tolist(), result["verdict"].values.tolist()):
        if verdict in (FITS, CANNOT_TELL):
            advice.append(NONE if verdict == FITS else UNDECIDED)
        else:
            advice.append(_advise(Miss(statistic, verdict == TOO_HIGH, from_posterior), vae, noise_is_too_strong))
    causes, options = zip(*advice)
    return result.assign(
        cause=labelled(causes, "usual cause", "statistic"), advice=labelled(options, "try", "statistic")
    )


def _advise(miss: Miss, vae: EAVAE, noise_is_too_strong: bool) -> Advice:
    if miss.statistic not in BUILT_IN:
        return OWN
    if miss.statistic == RESIDUAL:
        return _on_noise(vae, miss.is_high)
    # Noise lifts the faintest images, and makes pixels look Normal. Given a real image's latents, it explains any miss.
    is_like_noise = miss.from_posterior or (miss.statistic, miss.is_high) in ((FLOOR, True), (KURTOSIS, False))
    if noise_is_too_strong and is_like_noise:
        return _on_noise(vae, is_high=True)
    if miss.from_posterior:
        return MEANS if vae.pixels.measure == "pseudo-likelihood" else GUIDE
    return _on_tails(vae, miss.is_high) if miss.statistic == KURTOSIS else _on_scale(vae)


def _on_noise(vae: EAVAE, is_high: bool) -> Advice:
    cause = f"The noise, σ = {vae.noise_level:.3g}, is {'stronger' if is_high else 'weaker'} than in real images."
    if not vae.pixels.has_sigma:
        return Advice(cause, "a likelihood with a learned noise level")
    if not vae.architecture.learn_sigma:
        return Advice(cause, "--learn-sigma")
    return Advice(f"{cause} It is learned, but one σ serves all images.", "--likelihood student-t")


def _on_scale(vae: EAVAE) -> Advice:
    if not vae.scale.count:
        return Advice("Without a scale, all images get much the same contrast.", "an EA-VAE, such as lognormal-laplace")
    if not vae.architecture.learns("s"):
        return Advice("The prior of s does not match the images' contrasts.", "--learn-prior s")
    return Advice("The prior of s is learned, but its family has the wrong shape.", "another --scale-prior")


def _on_tails(vae: EAVAE, is_high: bool) -> Advice:
    if is_high:
        return Advice("The latents' tails are too heavy.", "--latent-prior 'Normal(0, 1)'")
    return Advice("Real images are sparser than the latents.", "--latent-prior 'StudentT(df=3)'")
