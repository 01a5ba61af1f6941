"""From an audit's figures to plain words."""

from typing import NamedTuple

import xarray as xr
from torch import Tensor

CORRUPTED = ("faded", "blurred", "noisy")
PASS, UNKNOWN = "pass", "unknown"
MOST_R_HAT, LEAST_ESS, LEAST_CONVERGED = 1.05, 100, 0.8
NUTS_SD_RATIO, MOST_NUTS_MEAN_ERROR = (0.75, 1.33), 0.5
LARGE_BIAS = 1  # in true sds


class Bands(NamedTuple):
    """Where a site's figures must lie."""

    coverage_90: tuple[float, float]
    coverage_50: tuple[float, float]
    sd_ratio: tuple[float, float]

    def __str__(self) -> str:
        return (
            "90% intervals hold {:.0%} to {:.0%} of the true mass, its 50% intervals hold {:.0%} to {:.0%}, and its "
            "median sd is {:g} to {:g} times the true one"
        ).format(*self.coverage_90, *self.coverage_50, *self.sd_ratio)


# The figures of z are averages over many units. Those of s rest on one number an image, and are noisier.
FOR_Z = Bands(coverage_90=(0.85, 0.95), coverage_50=(0.45, 0.55), sd_ratio=(0.9, 1.1))
FOR_OTHER_SITES = Bands(coverage_90=(0.80, 0.97), coverage_50=(0.40, 0.62), sd_ratio=(0.8, 1.25))
RULE = (
    f"A group passes if, for z, the guide's {FOR_Z}; and if, for s and any other site, its {FOR_OTHER_SITES}. It is "
    f"unknown unless {LEAST_CONVERGED:.0%} of its images reach R-hat below {MOST_R_HAT} and an effective sample size "
    f"above {LEAST_ESS}, and the sampler agrees with NUTS."
)


def has_converged(r_hat: Tensor, ess: Tensor) -> Tensor:
    return (r_hat < MOST_R_HAT) & (ess > LEAST_ESS)


def judge(audit: xr.Dataset) -> list[str]:
    """Each group's verdict: pass, unknown, or what is wrong."""
    return [_judge_group(audit.isel(group=index)) for index in range(audit.sizes["group"])]


def overall(audit: xr.Dataset) -> str:
    """`pass`, `fail` or `unknown`, for the clean test images."""
    verdicts = set(audit["verdict"].drop_sel(group=list(CORRUPTED)).values)
    return "fail" if verdicts - {PASS, UNKNOWN} else UNKNOWN if UNKNOWN in verdicts else PASS


def in_words(audit: xr.Dataset, betas: tuple[float, float], refined: bool = False) -> list[str]:
    subject = "refined posterior" if refined else "guide"
    verdicts = dict(zip(audit["group"].values, audit["verdict"].values))
    others = "; ".join(
        f"{group}: {word}" for group, word in verdicts.items() if word != PASS and group not in CORRUPTED
    )
    advice = "" if refined else " Use posterior(x, refine=True) or encode --refine, and check that with audit --refine."
    doubt = f"chains did not converge ({others})" if _agrees_with_nuts(audit) else "sampler and Pyro's NUTS disagree"
    sentences = [
        {
            PASS: f"Verdict: pass. In every contrast group, the {subject}'s sds and intervals are the right size.",
            "fail": f"Verdict: fail. The {subject}'s uncertainty is not the true posterior's ({others}).{advice}",
            UNKNOWN: f"Verdict: unknown. The reference {doubt}. Try more --draws.",
        }[overall(audit)],
        "On corrupted images, " + "; ".join(f"{group}: {verdicts[group]}" for group in CORRUPTED) + ".",
    ]
    if betas != (1, 1) and not refined:
        sentences.append(
            f"Training ended with β = {betas[0]:g} for z and {betas[1]:g} for s, so the guide aimed at a tempered "
            "posterior, not at the true one that it is compared with here."
        )
    return sentences


def _agrees_with_nuts(audit: xr.Dataset) -> bool:
    if "nuts_sd_ratio" not in audit:
        return True
    low, high = NUTS_SD_RATIO
    return bool(low < audit["nuts_sd_ratio"] < high and audit["nuts_mean_error"] < MOST_NUTS_MEAN_ERROR)


def _judge_group(group: xr.Dataset) -> str:
    if not (_agrees_with_nuts(group) and group["converged"] >= LEAST_CONVERGED):
        return UNKNOWN
    faults = {site: _fault(group, site) for site in sorted(group["latent"].values)}
    return ", ".join(f"{site} {fault}" for site, fault in faults.items() if fault) or PASS


def _fault(group: xr.Dataset, site: str) -> str | None:
    bands = FOR_Z if site == "z" else FOR_OTHER_SITES
    is_within = {name: low <= group[f"{site}_{name}"] <= high for name, (low, high) in bands._asdict().items()}
    if all(is_within.values()):
        return None
    ratio, coverage = group[f"{site}_sd_ratio"], group[f"{site}_coverage_90"]
    if group[f"{site}_mean_error"] > LARGE_BIAS and coverage < bands.coverage_90[0]:
        return "biased"
    if ratio < bands.sd_ratio[0]:
        return "too narrow"
    if ratio > bands.sd_ratio[1] or coverage > bands.coverage_90[1]:
        return "too wide"
    return "of the wrong shape" if is_within["coverage_90"] else "biased"
