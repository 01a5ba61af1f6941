"""For each miss of a predictive check: its usual cause, and what to try next.

Each function below yields the advice that applies, most specific first. None names an option that the model has.
"""

import math
from collections.abc import Iterator

import xarray as xr

from pyro_eavae.diagnostics import ppc
from pyro_eavae.distributions.helpers import noise_sd
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.likelihoods import LEAST_SIGMA
from pyro_eavae.results import labelled

Advice = Iterator[tuple[str, str]]  # a cause, and an option to try
NEARLY = 0.95


def with_advice(result: xr.Dataset, vae: EAVAE, from_posterior: bool, null_size: int = 0) -> xr.Dataset:
    """A result of `predictive_check`, with a `cause` and an `advice`. `null_size` is that of the data's null space."""
    names = result["statistic"].values.tolist()
    causes, options = zip(*(next(_on_statistic(name, result, vae, from_posterior, null_size)) for name in names))
    cause, advice = labelled(causes, "usual cause", "statistic"), labelled(options, "try", "statistic")
    return result.assign(cause=cause, advice=advice)


def _on_statistic(name: str, result: xr.Dataset, vae: EAVAE, from_posterior: bool, null_size: int) -> Advice:
    row, floor = result.sel(statistic=name), result.sel(statistic=ppc.FLOOR)
    verdict, noise, settings = row["verdict"].item(), float(result["noise_level"]), vae.architecture
    is_high = verdict == ppc.TOO_HIGH
    if verdict == ppc.CANNOT_TELL:
        yield "There are too few replicates or groups, or the statistic is not finite.", "more --replicates or --images"
    if verdict not in ppc.MISSES:
        yield "", ""
    if name not in ppc.BUILT_IN:
        yield "It is your own statistic, so no usual cause is known.", "mend the other misses, then see the examples"
    share_of_rank = 1 - null_size / math.prod(settings.shape)
    is_explained = null_size and row["observed"] > NEARLY * row["replicated"] * math.sqrt(share_of_rank)
    if name == ppc.RESIDUAL and is_high and is_explained:
        yield "The model's noise also fills the data's null space. No option mends that.", ""
    # A subclass may have put a noise of its own in the place of σ.
    likelihood = vae.parts.likelihood
    is_sigma = likelihood.has_sigma and math.isclose(noise_sd(likelihood.at(0.0)), result.noise_sd, rel_tol=1 - NEARLY)
    # Noise is all that a posterior replicate adds to an observation, so there too much of it explains any miss.
    if floor["verdict"] == ppc.TOO_HIGH and noise > floor["replicated"] / 2 and (name == ppc.FLOOR or from_posterior):
        yield from _on_too_much_noise(settings, is_sigma, noise, float(floor["observed"]))
    if name == ppc.RESIDUAL:
        yield from _on_residual(settings, is_sigma, is_high)
    if from_posterior and name in (ppc.FANO, ppc.ZEROS):
        option = "--likelihood negative-binomial" if settings.likelihood == "poisson" else "a likelihood of your own"
        yield "The counts vary otherwise than the likelihood's, at the model's rates.", option
    if from_posterior and vae.queries.measure == "pseudo-likelihood":
        yield "The replicates of Bernoulli pixels are means, without the images' fine detail.", "--likelihood normal"
    if from_posterior:
        yield "The decoder loses part of each observation.", "more --latents"
    if name in (ppc.KURTOSIS, ppc.VECTOR_KURTOSIS):
        yield from _on_tails(settings, is_high)
    yield from _on_scale(settings, is_too_even=is_high and name in (ppc.CORRELATION, ppc.VECTOR_CORRELATION))


def _on_too_much_noise(settings: Architecture, is_sigma: bool, noise: float, floor: float) -> Advice:
    cause = f"The noise, σ = {noise:.3g}, drowns the faintest observations."
    if settings.likelihood == "structured":
        yield f"{cause} That is by design: it explains them away.", ""
    if not is_sigma:
        yield cause, "a likelihood with less noise"
    if not settings.learn_sigma:
        yield cause, "--learn-sigma"
    if len(settings.shape) > 1 and min(settings.sigma, noise) > floor > 2 * LEAST_SIGMA:
        option = f"--sigma {floor / 2:.2g}, with a fifth of the --learning-rate"  # a small σ makes steep gradients
        yield f"{cause} A learned σ comes down slowly, so start it lower.", option
    yield f"{cause} One σ serves all observations.", "a likelihood whose noise grows with the signal"


def _on_residual(settings: Architecture, is_sigma: bool, is_high: bool) -> Advice:
    cause = f"The noise is {'stronger' if is_high else 'weaker'} than what the model leaves of the data."
    if settings.likelihood == "structured":
        yield f"{cause} Its usual level was measured in training, and these data may differ.", "more --images"
    if not is_sigma:
        yield cause, "a likelihood with a learned noise level"
    if not settings.learn_sigma:
        yield cause, "--learn-sigma"
    if is_high:
        yield f"{cause} σ may still be falling, or these data are easier than most.", "more --steps"
    yield f"{cause} σ was learned on training data, which it fits better.", "more data, or fewer --steps"


def _on_scale(settings: Architecture, is_too_even: bool) -> Advice:
    """`is_too_even` says that distant parts of a replicate share their contrast more than those of real data do."""
    if not settings.scale_count:
        yield "Without a scale, all observations get much the same contrast.", "an EA-VAE, such as gamma-laplace"
    if not settings.learns("s"):
        sites = "both" if settings.learns("z") else "s"
        yield "The prior of s does not match the data's contrasts.", f"--learn-prior {sites}"
    if settings.scale_count > 1:
        yield "The scales are independent in the prior, and real data need not use them so.", "fewer --scales"
    if is_too_even and settings.network == "dense":
        yield "One scale serves the whole observation, and real contrast is more local.", "--scales 8"
    yield "The prior of s is learned, but its family has the wrong shape.", "another --scale-prior"


def _on_tails(settings: Architecture, is_high: bool) -> Advice:
    family = settings.latent_prior.name
    if is_high:
        option = "more --latents" if family == "Normal" else "--latent-prior 'Normal(0, 1)'"
        yield "The replicates have more extreme values than real data.", option
    if family != "StudentT":
        yield "Real data are sparser than the latents' prior.", "--latent-prior 'StudentT(df=3)'"
    option = "--scales 8" if settings.scale_count == 1 and settings.network == "dense" else "more --latents"
    yield "An edge needs several latents to be large at once, and in the prior they are independent.", option
