"""For each miss of a predictive check: its usual cause, and what to try next."""

import math
from typing import NamedTuple

import xarray as xr

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.checks.predictive import CANNOT_TELL, TOO_HIGH, TOO_LOW
from pyro_eavae.checks.statistics import BUILT_IN, CORRELATION, FLOOR, KURTOSIS, RESIDUAL
from pyro_eavae.models.likelihoods import LEAST_SIGMA
from pyro_eavae.models.vae import EAVAE


class Advice(NamedTuple):
    cause: str
    option: str


NONE = Advice("", "")
UNDECIDED = Advice("There are too few replicates, or the statistic is not finite.", "--replicates 200")
OWN = Advice("It is your own statistic, so no usual cause is known.", "mend the other misses, then see the pictures")
MEANS = Advice("The replicates of Bernoulli pixels are means, without the images' fine detail.", "--likelihood normal")
GUIDE = Advice("The guide or the decoder loses part of each image.", "eavae audit; if that passes, more --latents")
EMPTY = Advice("The model's noise also fills the dimensions that the images leave empty. No option mends that.", "")
NEARLY = 0.95


def with_advice(result: xr.Dataset, vae: EAVAE, from_posterior: bool, empty: int = 0) -> xr.Dataset:
    """A result of `predictive_check`, with a `cause` and an `advice` for each statistic that misses.

    `empty` is the number of dimensions that the real images do not fill.
    """
    adviser = Adviser(vae, result, from_posterior, empty)
    causes, options = zip(*map(adviser.on, result["statistic"].values.tolist()))
    return result.assign(
        cause=labelled(causes, "usual cause", "statistic"), advice=labelled(options, "try", "statistic")
    )


class Adviser(NamedTuple):
    """It never advises an option that the model has already."""

    vae: EAVAE
    result: xr.Dataset
    from_posterior: bool
    empty: int

    def on(self, statistic: str) -> Advice:
        verdict = self.result["verdict"].sel(statistic=statistic).item()
        if verdict not in (TOO_HIGH, TOO_LOW):
            return UNDECIDED if verdict == CANNOT_TELL else NONE
        is_high = verdict == TOO_HIGH
        if statistic not in BUILT_IN:
            return OWN
        if statistic == RESIDUAL and is_high and self._residual_lacks_only_empty_dimensions():
            return EMPTY
        # Noise is all that a posterior replicate adds to an image, so there it explains any miss.
        if self._faint_images_drown() and (statistic == FLOOR or self.from_posterior):
            return self._on_drowning()
        if statistic == RESIDUAL:
            return self._on_residual(is_high)
        if self.from_posterior:
            return MEANS if self.vae.pixels.measure == "pseudo-likelihood" else GUIDE
        if statistic == KURTOSIS:
            return self._on_tails(is_high)
        return self._on_scale(is_too_even=statistic == CORRELATION and is_high)

    def _residual_lacks_only_empty_dimensions(self) -> bool:
        residual = self.result.sel(statistic=RESIDUAL)
        filled_share = 1 - self.empty / math.prod(self.vae.architecture.shape)
        expected = float(residual["replicated"]) * math.sqrt(filled_share)
        return self.empty > 0 and float(residual["observed"]) > NEARLY * expected

    def _faint_images_drown(self) -> bool:
        """Whether the faintest replicates have too much contrast, and much of it is noise."""
        floor = self.result.sel(statistic=FLOOR)
        return floor["verdict"].item() == TOO_HIGH and self.vae.noise_level > float(floor["replicated"]) / 2

    def _on_drowning(self) -> Advice:
        floor = float(self.result["observed_floor"])
        cause = f"The noise, σ = {self.vae.noise_level:.3g}, drowns the faintest images."
        if not self.vae.pixels.has_sigma:
            return Advice(cause, "a likelihood with less noise")
        if not self.vae.architecture.learn_sigma:
            return Advice(cause, "--learn-sigma")
        if min(self.vae.architecture.sigma, self.vae.noise_level) > floor and floor / 2 > LEAST_SIGMA:
            option = f"--sigma {floor / 2:.2g}, with a fifth of the --learning-rate"  # a small σ makes steep gradients
            return Advice(f"{cause} A learned σ comes down slowly, so start it lower.", option)
        return Advice(f"{cause} One σ serves all images.", "a likelihood whose noise grows with the signal")

    def _on_residual(self, is_high: bool) -> Advice:
        cause = f"The noise is {'stronger' if is_high else 'weaker'} than what the model leaves of real images."
        if not self.vae.pixels.has_sigma:
            return Advice(cause, "a likelihood with a learned noise level")
        if not self.vae.architecture.learn_sigma:
            return Advice(cause, "--learn-sigma")
        if is_high:
            return Advice(f"{cause} σ may still be falling, or these images are easier than most.", "more --steps")
        return Advice(
            f"{cause} σ was learned on training images, which it fits better.", "more images, or fewer --steps"
        )

    def _on_scale(self, is_too_even: bool) -> Advice:
        """`is_too_even` says that distant parts of a replicate share their contrast more than those of a real image."""
        settings = self.vae.architecture
        if not self.vae.scale.count:
            return Advice("Without a scale, all images get much the same contrast.", "an EA-VAE, such as gamma-laplace")
        if not settings.learns("s"):
            option = "--learn-prior both" if settings.learns("z") else "--learn-prior s"
            return Advice("The prior of s does not match the images' contrasts.", option)
        if self.vae.scale.count > 1:
            return Advice(
                "The scales are independent in the prior, and real images need not use them so.", "fewer --scales"
            )
        if is_too_even and self._could_have_more_scales():
            return Advice("One scale serves the whole image, and real contrast is more local.", "--scales 8")
        return Advice("The prior of s is learned, but its family has the wrong shape.", "another --scale-prior")

    def _on_tails(self, is_high: bool) -> Advice:
        family = self.vae.architecture.latent_prior.name
        if is_high:
            option = "more --latents" if family == "Normal" else "--latent-prior 'Normal(0, 1)'"
            return Advice("The replicates have more extreme pixels than real images.", option)
        if family != "StudentT":
            return Advice("Real images are sparser than the latents' prior.", "--latent-prior 'StudentT(df=3)'")
        option = "--scales 8" if self._could_have_more_scales() else "more --latents"
        return Advice(
            "An edge needs several latents to be large at once, and in the prior they are independent.", option
        )

    def _could_have_more_scales(self) -> bool:
        return self.vae.scale.count == 1 and self.vae.architecture.network == "dense"
