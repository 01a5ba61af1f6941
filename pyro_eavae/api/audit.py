"""`audit`: a run's guide against the model's posterior."""

from pathlib import Path

from pyro_eavae.batching import chunk_size
from pyro_eavae.diagnostics.audit import CHUNKS_OF_DRAWS, AuditSettings, audit_guide
from pyro_eavae.diagnostics.ranking import held_out_batch
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.report.audit import audit_report
from pyro_eavae.report.page import Report, report_folder
from pyro_eavae.runs.run import Run

NETCDF_FILE = "audit.nc"
FEWEST_CANDIDATES = 200  # the test observations among which the quantiles of contrast are found


def audit(
    run: Run,
    out: str | Path | None = None,
    *,
    refine: bool = False,
    images: int | None = None,
    draws: int = 300,
    chains: int = 4,
    nuts_images: int = 2,
    seed: int = 0,
    overwrite: bool = False,
    figure_format: str = "svg",
) -> Report:
    """Compare a run's guide with the model's posterior, as MCMC samples it.

    The observations, and any covariates, are those of the run's test split.

    Parameters
    ----------
    run : Run
        A finished run.
    out : str or Path, optional
        A folder for the report, and for its figures as `audit.nc`.
    refine : bool, default False
        Whether to audit the refined posterior, in place of the guide.
    images : int, optional
        How many observations to audit. The default is 200 for a small linear decoder, and otherwise 20.
    draws : int, default 300
        HMC's draws in each chain.
    chains : int, default 4
        HMC's chains for each observation.
    nuts_images : int, default 2
        On how many observations Pyro's NUTS checks that sampler.
    seed : int, default 0
        Fixes the random numbers.
    overwrite : bool, default False
        Whether a different report in `out` may be replaced.
    figure_format : {"svg", "pdf", "png"}, default "svg"
        The format of the figures that are written.

    Returns
    -------
    Report
        `report.facts["verdict"]` is "pass", "fail" or "unknown".

    Raises
    ------
    UsageError
        If an option is out of range, or the model has a discrete latent.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> run = ea.fit(ea.build("gamma-laplace", data, latents=9), data, steps=20, detector=False)
    >>> ea.audit(run, images=5, draws=4, nuts_images=0).facts["verdict"]  # too few draws to tell
    'unknown'
    """
    settings = AuditSettings.checked(
        refine=refine, images=images, draws=draws, chains=chains, nuts_images=nuts_images, seed=seed
    )
    data = run.load_data()
    count = max(settings.images or FEWEST_CANDIDATES, CHUNKS_OF_DRAWS * chunk_size(data.test[0].numel()))
    with report_folder(out, ["audit", run.vae, settings], overwrite, [NETCDF_FILE], figure_format) as outputs:
        result = audit_guide(Evaluation(run.vae, data), held_out_batch(run, count), settings)
        report = audit_report(run, result, settings)
        report.write(out, outputs, [(NETCDF_FILE, bytes(result.to_netcdf(engine="h5netcdf")))], figure_format)
    return report
