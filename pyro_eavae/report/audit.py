"""`audit`: a run's guide against its true posterior, as a report."""

from pathlib import Path
from typing import Any

from pyro_eavae.analysis.inference_data import save_netcdf
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.checks.audit import AuditSettings, audit_guide
from pyro_eavae.checks.verdict import LEAST_ESS, MOST_R_HAT, RULE, in_words, overall
from pyro_eavae.devices import keep_freed_memory
from pyro_eavae.report.page import Report, Section, check_report_folder
from pyro_eavae.report.panels import Curve, Dots, Histogram
from pyro_eavae.report.subjects import data_name, describe, settings_of
from pyro_eavae.runs.run import Run


def audit(run: Run, out: str | Path | None = None, **options: Any) -> Report:
    """Compare the guide with MCMC on the model itself, and save the report in `out`.

    The options are `images`, `draws`, `chains`, `nuts_images` and `seed`. `report.facts["verdict"]` is
    `pass`, `fail` or `unknown`.
    """
    settings = AuditSettings.checked(**options)
    check_report_folder(out)
    keep_freed_memory()
    result = audit_guide(Probe(run.vae, run.load_data()), settings)

    def part(*names: str, prefixes: tuple[str, ...] = ()) -> dict:
        return {run.name: result[[name for name in map(str, result) if name in names or name.startswith(prefixes)]]}

    pseudo = ["Cross-entropy on grey pixels is no density, so log p(x) is a pseudo-likelihood here."]
    sections = [
        Section(
            "coverage",
            "The guide against the true posterior",
            part("verdict", "group_contrast", prefixes=("z_cov", "z_sd", "z_mean", "s_cov", "s_sd", "s_mean")),
            [
                *(Dots(f"{site}_coverage_90", levels={"right": 0.9}) for site in "zs"),
                *(Dots(f"{site}_sd_ratio", levels={"right": 1}) for site in "zs"),
            ],
            notes=["Points below the line mean an overconfident guide; z means the informative units.", RULE],
            tabled=["group"],
        ),
        Section(
            "convergence",
            "Can the reference be trusted?",
            part("converged", "r_hat", "ess", prefixes=("nuts_",)),
            [Histogram("r_hat", marks={"at most": MOST_R_HAT}), Histogram("ess", marks={"at least": LEAST_ESS})],
            "on a few images, the many-image sampler's sds are {nuts_sd_ratio} times those of Pyro's NUTS.",
            tabled=["group"],
        ),
        Section(
            "calibration",
            "Simulation-based calibration",
            part("ranks", "z_rank_p", "s_rank_p"),
            [Curve("ranks", levels={"right": 1})],
            "on images drawn from the model itself, uniform ranks have p = {z_rank_p} for z; p = {s_rank_p} for s.",
            ["Flat is right. A cup means a guide that is too narrow, a hump too wide, and a slope biased."],
        ),
        Section(
            "evidence",
            "log p(x) and the ELBO's gap",
            part("log_likelihood", "image_log_likelihood", "elbo_gap", "pareto_k"),
            [Dots("elbo_gap", levels={"exact guide": 0}), Dots("pareto_k", levels={"reliable below": 0.7})],
            notes=[
                "The gap is the KL from the guide to the true posterior, in nats. Above a k̂ of 0.7 the guide is no "
                "safe importance proposal, which is why log p(x) comes from annealed importance sampling.",
                *(pseudo if run.vae.architecture.likelihood == "bernoulli" else []),
            ],
            tabled=["group"],
        ),
    ]
    plan = run.settings.plan
    betas = (plan.beta_z.end, 1.0 if run.vae.scale_prior is None else plan.beta_s.end)
    facts = {"verdict": overall(result), "settings": settings.model_dump(), "runs": settings_of({run.name: run})}
    summary = [*in_words(result, betas), describe(run.name, run)]
    report = Report(f"Audit of {run.name} on {data_name(run)}", summary, sections, facts=facts)
    if out is not None:
        save_netcdf(result, Path(out, "audit.nc"))
        report.save(out)
    return report
