"""Whether the guide's intervals are those of the model's posterior: on held-out data, and for each observation.

Over the guide's noise ε, an exact guide makes the posterior a standard Normal, whose score (the gradient of its
log density) is −ε. So the true score plus ε measures the guide's error, and has no sampling error where there is none.
"""

from functools import partial

import torch
from torch import Tensor

from pyro_eavae.batching import CPU, chunk_size, subsample_rows
from pyro_eavae.devices import seeded
from pyro_eavae.infer.log_density import LogDensity
from pyro_eavae.infer.protocol import Program
from pyro_eavae.infer.reparam import Reparameterisation, for_every_observation, normal_points, split_noise
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations
from pyro_eavae.settings import Settings

DRAWS = 32
FEWEST_OBSERVATIONS, MOST_OBSERVATIONS = 8, 128
LEVEL, HALF_WIDTH = 0.9, 1.6449  # the central interval that is judged, and its half width in sds
MOST_COVERAGE_ERROR = 0.05
SHARE_JUDGED = 0.99  # of a site's elements, so that one stray unit in hundreds does not decide
LEAST_PRECISION = 1e-6
# The error in coverage that an observation may have. It grows with the number of latents, as the cost of refining does.
TOLERANCE_FOR_A_LATENT, LEAST_TOLERANCE, MOST_TOLERANCE = 0.0016, 0.1, 0.25
TESTS = ((2, 0.5), (16, 1.0))  # a number of draws, and the share of the tolerance within which they pass it


class GuideCheck(Settings):
    """By site: the estimated true mass in the guide's 90% intervals, and its mean error for the worst element.

    A guide that could not be measured has not passed, and `reason` says why.
    """

    passed: bool
    observations: int = 0
    coverage: dict[str, float] = {}
    coverage_error: dict[str, float] = {}
    reason: str = ""


def check_guide(program: Program, batch: Observations) -> GuideCheck:
    """Measure the guide on an even sample of held-out observations. It is deterministic, and raises nothing."""
    try:
        with seeded(0):
            return _measure(program, batch)
    except Exception as error:  # a user's program can fail in any way, and that must not cost a finished fit
        return GuideCheck(passed=False, reason=f"{type(error).__name__}: {error}")


@torch.no_grad()
def needs_refining(program: Program, batch: Observations) -> Tensor:
    """For each observation, (N,) on the CPU: whether the guide has not been shown to be right for it.

    Its check says nothing of an observation unlike those that it was made on, so each has to pass a test of its own.
    """
    doubted = torch.ones(len(batch), dtype=torch.bool, device=CPU)
    if not program.queries.guide_is_accurate:
        return doubted
    is_whole = doubted.clone() if batch.mask is None else batch.mask.flatten(1).all(1).cpu()
    first = LogDensity(VectorisedProgram(program, batch[:1]), exact=True)
    tolerance = min(max(TOLERANCE_FOR_A_LATENT * first.size, LEAST_TOLERANCE), MOST_TOLERANCE)
    for draws, share in TESTS:
        test, tested = partial(_worst_error, draws), (doubted & is_whole).nonzero()[:, 0]
        for rows, errors in first.program.chunks(test, batch, draws * first.program.size, tested):
            doubted[rows] = errors.cpu() > share * tolerance
    return doubted


def _worst_error(draws: int, chunk: VectorisedProgram) -> Tensor:
    """Of the coverages of each observation's latents, (N,). It counts only what a Normal can mend."""
    density = LogDensity(chunk, exact=True)
    points = normal_points(draws, density.size)
    noise = for_every_observation(points / points.square().mean(0).sqrt(), chunk.x)
    error = density.with_gradient(noise)[1] + noise
    odd_part = (error - error.roll(draws // 2, 0)) / 2  # the second half of the points mirrors the first
    return (_coverage(noise, error.mean(0) + odd_part) - LEVEL).abs().amax(1)


@torch.no_grad()
def _measure(program: Program, batch: Observations) -> GuideCheck:
    first = VectorisedProgram(program, batch[:1])
    count = max(FEWEST_OBSERVATIONS, chunk_size(DRAWS * first.size, MOST_OBSERVATIONS))
    density = LogDensity(first.on(batch[subsample_rows(len(batch), count)]), exact=True)
    if unmapped := _unmapped_sites(density.program):
        return GuideCheck(passed=False, reason=f"The guide of {unmapped[0]!r} is no known map from Normal noise.")
    half = torch.randn(DRAWS // 2, len(density.x), density.size, device=CPU).to(density.x)
    noise = torch.cat([half, -half])
    coverage = _coverage(noise, density.with_gradient(noise)[1] + noise).cpu()
    by_site = split_noise(coverage[None], density.sites)
    mean_errors = {name: (part[0] - LEVEL).abs().mean(0) for name, part in by_site.items()}
    errors = {name: float(of_elements.quantile(SHARE_JUDGED)) for name, of_elements in mean_errors.items()}
    return GuideCheck(
        passed=max(errors.values()) <= MOST_COVERAGE_ERROR,
        observations=len(density.x),
        coverage={name: round(float(part.mean()), 4) for name, part in by_site.items()},
        coverage_error={name: round(error, 4) for name, error in errors.items()},
    )


def _coverage(noise: Tensor, score_error: Tensor) -> Tensor:
    """The true mass inside each element's interval, (N, size), from a regression of its score's error on its noise.

    The intercept is a shift of the mean, and the slope an error of the precision. What is left comes from correlations
    that the guide lacks, and lowers the marginal precision as in a Schur complement. Far from the truth this is rough.
    """
    intercept = score_error.mean(0)
    slope = (score_error * noise).mean(0) / noise.square().mean(0)
    unexplained = (score_error - intercept - slope * noise).square().mean(0)
    precision = (1 - slope).clamp(min=LEAST_PRECISION)
    precision = (precision - unexplained / precision.mean(1, keepdim=True)).clamp(min=LEAST_PRECISION)
    mean, sd = intercept / precision, precision.rsqrt()
    return (torch.special.ndtr((HALF_WIDTH - mean) / sd) - torch.special.ndtr((-HALF_WIDTH - mean) / sd)).nan_to_num(0)


def _unmapped_sites(program: VectorisedProgram) -> list[str]:
    """The sites whose guide is no known map from Normal noise, and any auxiliary sites, which the model lacks."""
    with program.one_pass() as particles:
        handler = Reparameterisation(particles, {}, exact=True)
        particles.guide(handler)
    return [name for name, site in program.unobserved.items() if not (site.in_model and name in handler.log_densities)]
