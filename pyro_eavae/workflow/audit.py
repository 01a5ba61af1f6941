"""`audit`: a run's guide against its true posterior."""

from pathlib import Path

from pyro_eavae.analysis.inference_data import save_netcdf
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.checks.audit import AuditSettings, audit_guide
from pyro_eavae.devices import keep_freed_memory
from pyro_eavae.report.audit import audit_report
from pyro_eavae.report.page import Report, check_report_folder
from pyro_eavae.runs.run import Run
from pyro_eavae.settings import explaining_unknown_options


@explaining_unknown_options
def audit(
    run: Run,
    out: str | Path | None = None,
    *,
    refine: bool = False,
    images: int | None = None,
    draws: int | None = None,
    chains: int | None = None,
    nuts_images: int | None = None,
    seed: int | None = None,
) -> Report:
    """Compare the guide, or with `refine` the refined posterior, with MCMC on the model itself.

    The report is saved in `out`. `report.facts["verdict"]` is `pass`, `fail` or `unknown`.
    """
    settings = AuditSettings.checked(
        refine=refine, images=images, draws=draws, chains=chains, nuts_images=nuts_images, seed=seed
    )
    check_report_folder(out, ["audit.nc"])
    keep_freed_memory()
    result = audit_guide(Probe(run.vae, run.load_data()), settings)
    report = audit_report(run, result, settings)
    if out is not None:
        save_netcdf(result, Path(out, "audit.nc"))
        report.save(out)
    return report
