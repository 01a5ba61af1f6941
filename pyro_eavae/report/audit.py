"""An audit's results, as a report."""

import xarray as xr

from pyro_eavae.checks.audit import AuditSettings
from pyro_eavae.checks.simulation import FEWEST_USABLE
from pyro_eavae.checks.verdict import LEAST_ESS, MOST_R_HAT, RULE, in_words, overall
from pyro_eavae.report.page import Report, Section
from pyro_eavae.report.panels import Curve, Dots, Histogram
from pyro_eavae.report.subjects import data_name, describe, settings_of
from pyro_eavae.runs.run import Run

AGREEMENT = ("coverage_90", "coverage_50", "sd_ratio", "mean_error")


def audit_report(run: Run, result: xr.Dataset, settings: AuditSettings) -> Report:
    sites = sorted(map(str, result["latent"].values), key=lambda site: site != "z")
    subject = "refined posterior" if settings.refine else "guide"

    def part(*names: str) -> dict[str, xr.Dataset]:
        return {run.name: result[[name for name in names if name in result]]}

    overflow = ["The prior draws images too large for floating point, so there is nothing to rank."]
    pseudo = ["Cross-entropy on grey pixels is no density, so log p(x) is a pseudo-likelihood here."]
    sections = [
        Section(
            "coverage",
            f"The {subject} against the true posterior",
            part("verdict", "group_contrast", *(f"{site}_{figure}" for site in sites for figure in AGREEMENT)),
            [
                Dots(f"{site}_{figure}", levels={"right": right})
                for figure, right in (("coverage_90", 0.9), ("coverage_50", 0.5), ("sd_ratio", 1))
                for site in sites
            ],
            notes=["Points below the line mean an overconfident guide; z means the informative units.", RULE],
            tabled=["group"],
        ),
        Section(
            "convergence",
            "Can the reference be trusted?",
            part("converged", "r_hat", "ess", "nuts_sd_ratio", "nuts_mean_error"),
            [Histogram("r_hat", marks={"at most": MOST_R_HAT}), Histogram("ess", marks={"at least": LEAST_ESS})],
            "on a few images, the many-image sampler's sds are {nuts_sd_ratio} times those of Pyro's NUTS.",
            tabled=["group"],
        ),
        Section(
            "calibration",
            "Simulation-based calibration",
            part("ranks", "simulations", *(f"{site}_rank_p" for site in sites)),
            [Curve("ranks", levels={"right": 1})],
            "on the model's own images, the p-value of uniform ranks is {z_rank_p} for z; it is {s_rank_p} for s.",
            [
                "Flat is right. A cup means a guide that is too narrow, a hump too wide, and a slope biased.",
                *(overflow if result["simulations"] < FEWEST_USABLE else []),
            ],
        ),
        Section(
            "evidence",
            "log p(x) and the ELBO's gap",
            part("log_likelihood", "log_likelihood_error", "image_log_likelihood", "elbo_gap", "pareto_k"),
            [Dots("elbo_gap", levels={"exact guide": 0}), Dots("pareto_k", levels={"reliable below": 0.7})],
            notes=[
                "The gap is the KL from the guide to the true posterior, in nats. Above a k̂ of 0.7 the guide is no "
                "safe importance proposal, which is why log p(x) comes from annealed importance sampling.",
                *(pseudo if run.vae.pixels.measure == "pseudo-likelihood" else []),
            ],
            tabled=["group"],
        ),
    ]
    plan = run.settings.plan
    betas = (plan.beta_z.end, plan.beta_s.end if run.vae.scale.count else 1.0)
    facts = {"verdict": overall(result), "settings": settings.model_dump(), "runs": settings_of({run.name: run})}
    summary = [*in_words(result, betas, settings.refine), *_about_global_sites(result), *describe({run.name: run})]
    return Report(f"Audit of {run.name} on {data_name(run)}", summary, sections, facts=facts)


def _about_global_sites(result: xr.Dataset) -> list[str]:
    if not (held := result.attrs["global_sites"]):
        return []
    return [f"Global sites ({held}) belong to no image, and are not audited. They are held at their guides' medians."]
