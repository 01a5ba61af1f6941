"""An audit's results, as a report."""

import xarray as xr

from pyro_eavae.diagnostics import audit
from pyro_eavae.diagnostics.audit import CORRUPTED, LEAST_ESS, MOST_R_HAT, PASS, UNKNOWN, AuditSettings
from pyro_eavae.diagnostics.sbc import FEWEST_USABLE
from pyro_eavae.report.page import Report
from pyro_eavae.report.panels import Curve, Dots, Histogram
from pyro_eavae.report.section import Section
from pyro_eavae.report.subjects import data_name, describe, settings_of
from pyro_eavae.runs.run import Run

RULE = (
    "A group passes if each of its points lies between the lines, and points to their left mean overconfidence. "
    f"It is unknown unless {audit.LEAST_CONVERGED:.0%} of its members reach R-hat below {MOST_R_HAT} and an effective "
    f"sample size above {LEAST_ESS}, and the sampler agrees with NUTS. Here z means the informative units."
)
GAP = "The gap is the KL from the guide to the model's posterior, in nats. log p(x) is found by annealing."
NO_SIMULATIONS = (
    "There is nothing to rank: the prior draws data too large for floating point, or the model has a second observed "
    "site, whose simulated values cannot be given back to it."
)


def audit_report(run: Run, result: xr.Dataset, settings: AuditSettings) -> Report:
    sites = sorted(map(str, result["latent"].values), key=lambda site: site != "z")
    subject = "refined posterior" if settings.refine else "guide"

    def part(*names: str) -> dict[str, xr.Dataset]:
        return {run.name: result[[name for name in names if name in result]]}

    sections = [
        Section(
            "coverage",
            f"The {subject} against the model's posterior",
            part("verdict", "group_contrast", *(f"{site}_{figure}" for site in sites for figure in audit.OF_SITES)),
            [_agreement(site, figure) for figure in audit.FOR_Z for site in sites],
            notes=[RULE],
            question="Are the error bars the right size?",
            terms="Coverage is how much of the model's posterior, as MCMC finds it, lies inside a claimed interval.",
        ),
        Section(
            "convergence",
            "Can the reference be trusted?",
            part("converged", "r_hat", "ess", "nuts_sd_ratio", "nuts_mean_error"),
            [Histogram("r_hat", marks={"at most": MOST_R_HAT}), Histogram("ess", marks={"at least": LEAST_ESS})],
            "on a few observations, the batched sampler's sds are {nuts_sd_ratio} times those of Pyro's NUTS.",
            question="Did the sampler find the model's posterior?",
            terms="R-hat is near 1 when separate chains agree. The effective sample size counts independent draws.",
        ),
        Section(
            "calibration",
            "Simulation-based calibration",
            part("ranks", "simulations", *(f"{site}_rank_p" for site in sites)),
            [Curve("ranks", levels={"right": 1})],
            "on the model's own draws, the p-value of uniform ranks is {z_rank_p} for z; it is {s_rank_p} for s.",
            [
                "Flat is right. A cup means a guide that is too narrow, a hump too wide, and a slope biased.",
                *([NO_SIMULATIONS] if result["simulations"] < FEWEST_USABLE else []),
            ],
            question="On data that the model drew itself, is the truth where the guide expects it?",
            terms="The rank is the share of the guide's draws that lie below the latents that made the data.",
        ),
        Section(
            "evidence",
            "The ELBO's gap",
            part("elbo_gap", "log_likelihood_error"),
            [Dots("elbo_gap", marks={"exact guide": 0}, log=True)],
            notes=[GAP],
            question="How much of log p(x) does the guide lose?",
            terms="The ELBO is the lower bound on log p(x) that training raises.",
        ),
    ]
    plan = run.settings.plan
    betas = (plan.beta_z.end, plan.beta_s.end if run.vae.architecture.scale_count else 1.0)
    facts = {"verdict": audit.overall(result), "settings": settings.model_dump(), "runs": settings_of({run.name: run})}
    summary = in_words(result, betas, settings.refine, run.vae.queries.guide_is_accurate)
    title = f"Audit of {run.name} on {data_name(run)}"
    return Report(title, summary, sections, facts=facts, about=describe({run.name: run}))


def _agreement(site: str, figure: str) -> Dots:
    least, most = (audit.FOR_Z if site == "z" else audit.FOR_OTHER_SITES)[figure]
    return Dots(f"{site}_{figure}", marks={"least that passes": least, "most": most})


def in_words(result: xr.Dataset, betas: tuple[float, float], refined: bool, is_default: bool) -> list[str]:
    """The verdict, and what to do about it. `is_default` says that the default posterior is the guide's."""
    subject = "refined posterior" if refined else "guide"
    verdicts = dict(zip(result["group"].values, result["verdict"].values))
    corrupted = "; ".join(f"{group}: {verdicts.pop(group)}" for group in CORRUPTED if group in verdicts)
    faults = "; ".join(f"{group}: {word}" for group, word in verdicts.items() if word != PASS)
    verdict = audit.overall(result)
    if verdict == PASS:
        finding = f"In every contrast group, the {subject}'s sds and intervals are the right size."
    elif verdict != UNKNOWN:
        finding = f"The {subject}'s uncertainty is not the model's ({faults}). {_advice(refined, is_default)}"
    elif audit.agrees_with_nuts(result):
        finding = f"The reference chains did not converge ({faults}). Try more --draws."
    else:
        finding = "The reference sampler and Pyro's NUTS disagree. Try more --draws."
    sentences = [f"Verdict: {verdict}. {finding}"]
    if corrupted:
        sentences.append(f"On corrupted data, {corrupted}.")
    if betas != (1, 1) and not refined:
        sentences.append(
            f"Training ended with β = {betas[0]:g} for z and {betas[1]:g} for s, so the guide aimed at a tempered "
            "posterior, not at the one that it is compared with here."
        )
    if fixed := result.attrs["global_sites"]:
        sentences.append(f"Global sites ({fixed}) are not audited. They are fixed at their guides' medians.")
    return sentences


def _advice(refined: bool, is_default: bool) -> str:
    if refined:
        return "No Gaussian fits these posteriors well. Where their intervals matter, run Pyro's NUTS on `vae.model`."
    if is_default:
        return "This guide answers by default, so pass refine=True or --refine, and check that with audit --refine."
    return "That affects only refine=False, since the default is refined. Check the default with audit --refine."
