"""From an audit's figures to plain words."""

import xarray as xr
from torch import Tensor

CORRUPTED = ("blurred", "noisy")
PASS, UNKNOWN = "pass", "unknown"
MOST_R_HAT, LEAST_ESS, LEAST_CONVERGED = 1.05, 100, 0.8
BANDS = {"z_coverage_90": (0.85, 0.95), "z_sd_ratio": (0.9, 1.1), "s_coverage_90": (0.80, 0.97)}
RULE = (
    "A group passes if the guide's 90% intervals hold 85% to 95% of the true mass for z and 80% to 97% for s, and its "
    "median sd of z is 0.9 to 1.1 times the true one. It is unknown unless 80% of its images reach R-hat below 1.05 "
    "and an effective sample size above 100, and the sampler agrees with NUTS."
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


def in_words(audit: xr.Dataset, betas: tuple[float, float]) -> list[str]:
    verdicts = dict(zip(audit["group"].values, audit["verdict"].values))
    others = "; ".join(
        f"{group}: {word}" for group, word in verdicts.items() if word != PASS and group not in CORRUPTED
    )
    sentences = [
        {
            PASS: "Verdict: pass. In every contrast group, the guide's sds and 90% intervals are the right size.",
            "fail": f"Verdict: fail. The guide's uncertainty is not the true posterior's ({others}).",
            UNKNOWN: f"Verdict: unknown. The reference chains did not converge ({others}). Try more --draws.",
        }[overall(audit)],
        "On corrupted images, " + "; ".join(f"{group}: {verdicts[group]}" for group in CORRUPTED) + ".",
    ]
    if betas != (1, 1):
        sentences.append(
            f"Training ended with β = {betas[0]:g} for z and {betas[1]:g} for s, so the guide aimed at a tempered "
            "posterior, not at the true one that it is compared with here."
        )
    return sentences


def _judge_group(group: xr.Dataset) -> str:
    agrees = "nuts_sd_ratio" not in group or (0.75 < group["nuts_sd_ratio"] < 1.33 and group["nuts_mean_error"] < 0.5)
    if not (agrees and group["converged"] >= LEAST_CONVERGED):
        return UNKNOWN
    failing = {name[0] for name, (low, high) in BANDS.items() if name in group and not low <= group[name] <= high}
    return ", ".join(f"{site} {_fault(group, site)}" for site in sorted(failing)) or PASS


def _fault(group: xr.Dataset, site: str) -> str:
    ratio, coverage = group[f"{site}_sd_ratio"], group[f"{site}_coverage_90"]
    if ratio < 0.9:
        return "too narrow"
    if coverage > 0.9 or (ratio > 1.1 and group[f"{site}_mean_error"] < 1):
        return "too wide"
    return "biased"
