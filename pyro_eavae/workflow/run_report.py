"""The report that `svi` writes beside a run."""

from collections.abc import Sequence

from pyro_eavae.analysis.first_look import first_look
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.report.page import Report, Section
from pyro_eavae.report.panels import Pictures
from pyro_eavae.report.subjects import label_runs
from pyro_eavae.runs.run import Run
from pyro_eavae.workflow.analyze import analyze_labelled
from pyro_eavae.workflow.experiments import select

EXPERIMENTS = ("contrast", "filters", "scale")


def run_report(runs: Sequence[Run]) -> Report:
    """A first look, and then the first three experiments, for a run and perhaps its twin."""
    labelled = label_runs(runs)
    probes = {label: Probe(run.vae, run.load_data()) for label, run in labelled.items()}
    report = analyze_labelled(labelled, select(EXPERIMENTS), {}, probes)
    opening = Section(
        "first-look",
        "A blank, a faint and a clear image",
        {label: first_look(probe) for label, probe in probes.items()},
        [Pictures("pictures")],
        "the posterior keeps {blank} of the prior's variance on the blank image, {faint} on the faint one and {clear} "
        "on the clear one.",
    )
    report.sections.insert(0, opening)
    return report
