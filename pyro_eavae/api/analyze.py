"""`analyze`: the experiments that fit some runs, side by side; and the report that a new run gets."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import xarray as xr

from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.datasets.foreign import foreign_images, foreign_sources
from pyro_eavae.data.sources import data_root
from pyro_eavae.diagnostics.ppc import check_hidden
from pyro_eavae.diagnostics.variants import find_variants, runs_of, why_incomparable
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.experiments.contrast import first_look
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.experiments.training import training_record
from pyro_eavae.infer.log_density import CannotApply
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.report.experiments import Experiment, select
from pyro_eavae.report.hidden import hidden_section
from pyro_eavae.report.page import Report, report_folder
from pyro_eavae.report.panels import Curve, Pictures
from pyro_eavae.report.section import Section
from pyro_eavae.report.subjects import data_name, describe, settings_of
from pyro_eavae.results import labelled, with_column_names
from pyro_eavae.runs.run import Run

log = logging.getLogger(__name__)

RUN_EXPERIMENTS, RUN_IMAGES, RUN_HIDDEN = ("contrast", "filters", "scale"), 1000, 128
LEAST_BLANK_VARIANCE = 0.8
COLLAPSED = (
    "{label} has collapsed: no unit of z is informative. Try more --steps, a smaller --sigma, or annealing with "
    "--beta-z 0.01:1."
)
EXPLAINED = "{label} explains a blank {noun} away: its guide's variance there is {share:.2g} of the prior's."
UNEXPLAINED = (
    "{label} does not explain a blank {noun} away: its guide's variance there is {share:.2g} of the prior's, where "
    "explaining away would leave all of it. {advice}"
)


def analyze(
    runs: Run | Sequence[Run],
    out: str | Path | None = None,
    *,
    only: Iterable[str | int] | str | int | None = None,
    substitutes: Mapping[str, str] | None = None,
    overwrite: bool = False,
    figure_format: str = "svg",
) -> Report:
    """Run the paper's experiments on runs, side by side. One that does not fit a run is skipped, with the reason.

    Parameters
    ----------
    runs : Run or list of Run
        The runs to question, each on its own test set.
    out : str or Path, optional
        A folder for the page. By default no page is written.
    only : str, int or list of them, optional
        Experiments by name or number, such as `[1, "morphing"]`. The default is all.
    substitutes : dict, optional
        `{"chestmnist": path}` names the x-rays to use as a foreign domain.
    overwrite : bool, default False
        Whether to replace another report in `out`.
    figure_format : {"svg", "pdf", "png"}, default "svg"
        Of the files in `figures/`.

    Returns
    -------
    Report
        `report[experiment].results[run.name]` is an `xarray.Dataset`, and `report.skipped` says what was not run.

    Raises
    ------
    UsageError
        If an experiment or a substitute is unknown, or `out` holds another result.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False)
    >>> ea.analyze(run, only="contrast")["contrast"].results[run.name]["noise_variance"].dims
    ('contrast',)
    """
    experiments, by_label, substitutes = select(only), runs_of(find_variants(runs)), substitutes or {}
    if unknown := set(substitutes) - {"chestmnist"}:
        raise UsageError(f"In analyze only chestmnist takes a substitute, not {unknown.pop()!r}.")
    models = {label: [run.vae, run.settings.data] for label, run in by_label.items()}
    origin = ["analyze", models, [experiment.name for experiment in experiments], substitutes]
    with report_folder(out, origin, overwrite, figure_format=figure_format) as outputs:
        report = analyze_labelled(by_label, experiments, substitutes)
        report.write(out, outputs, figure_format=figure_format)
    return report


def run_report(runs: Sequence[Run]) -> Report:
    """A first look, the check that hides values, and the first three experiments, for a run and perhaps its twin."""
    by_label = runs_of(find_variants(runs))
    evaluations = {label: Evaluation(run.vae, run.load_data(), most=RUN_IMAGES) for label, run in by_label.items()}
    opening = Section(
        "first-look",
        "A blank, a faint and a clear observation",
        {label: with_column_names(first_look(each), each.data.columns) for label, each in evaluations.items()},
        [Pictures("pictures")],
        "the posterior's variance over the prior's is {blank} for a blank observation, {faint} for a faint one and "
        "{clear} for a clear one.",
    )
    hidden, skipped = check_hidden(by_label, RUN_HIDDEN)
    sections = [opening, hidden_section(hidden)] if hidden else [opening]
    report = _report(by_label, evaluations, select(RUN_EXPERIMENTS), sections)
    report.skipped += skipped
    return report


def analyze_labelled(runs: dict[str, Run], experiments: Sequence[Experiment], substitutes: Mapping[str, str]) -> Report:
    evaluations = {label: make_evaluation(run.vae, run.load_data(), substitutes) for label, run in runs.items()}
    report = _report(runs, evaluations, experiments)
    for section in report.sections:
        if section.name == "domains":
            if xrays := substitutes.get("chestmnist"):
                section.notes = [f"The x-rays are {Path(xrays).name}, standing in for ChestMNIST."]
            sources = [_other_domains(runs[label].load_data(), substitutes) for label in section.results]
            absent = dict.fromkeys(name for each in sources for name, source in each.items() if not source)
            report.skipped += [f"The domain {name} is not in the data root." for name in absent]
    return report


def make_evaluation(vae: EAVAE, data: Data, substitutes: Mapping[str, str]) -> Evaluation:
    return Evaluation(vae, data, cache(lambda: foreign_images(data, _other_domains(data, substitutes))))


def _other_domains(data: Data, substitutes: Mapping[str, str]) -> dict[str, Source | None]:
    return foreign_sources(data, data.source.root if data.source else data_root(), substitutes)


def _report(
    runs: dict[str, Run],
    evaluations: dict[str, Evaluation],
    experiments: Sequence[Experiment],
    first: Sequence[Section] = (),
) -> Report:
    twins, sections, unfit = _find_twins(runs), [*first], defaultdict(list)
    for experiment in experiments:
        title = f"{experiment.number}. {experiment.title}"
        section = Section(experiment.name, title, {}, experiment.panels, experiment.reading, tabled=experiment.tabled)
        name = f"Experiment {experiment.number} ({experiment.name})"
        for label, evaluation in evaluations.items():
            if unmet := experiment.unmet(evaluation):
                unfit[f"{name} needs {unmet.what}."].append(label)
                continue
            log.info("%s: experiment %d (%s).", label, experiment.number, experiment.name)
            try:
                section.results[label] = with_column_names(experiment.compute(evaluation), evaluation.data.columns)
            except CannotApply as reason:
                unfit[f"{name}: {reason}"].append(label)
        if experiment.compare and twins and section.results.keys() >= set(twins):
            section.comparison = experiment.compare(*(section.results[label] for label in twins))
        if section.results:
            sections.append(section)
    sections.append(_training_section(runs, twins))
    collapsed = [label for label, evaluation in evaluations.items() if not len(evaluation.informative)]
    summary = []
    for label, evaluation in evaluations.items():
        if label in collapsed:
            summary.append(COLLAPSED.format(label=label))
            warn(summary[-1])
        else:
            share, noun = evaluation.blank_variance, "vector" if evaluation.is_vectors else "image"
            words = EXPLAINED if share >= LEAST_BLANK_VARIANCE else UNEXPLAINED
            advice = _advice_on_blanks(runs[label], runs)
            summary.append(words.format(label=label, noun=noun, share=share, advice=advice))
    subject = " and ".join(runs) if len(runs) < 3 else f"{len(runs)} runs"
    title = f"{subject} on {', '.join(dict.fromkeys(map(data_name, runs.values())))}"
    facts = {"experiments": [each.name for each in experiments], "collapsed": collapsed, "runs": settings_of(runs)}
    skipped = [f"{reason} It was skipped for {' and '.join(labels)}." for reason, labels in unfit.items()]
    return Report(title, summary, sections, skipped, facts, about=describe(runs))


def _training_section(runs: dict[str, Run], twins: Sequence[str]) -> Section:
    """The test loss is quick, and is read against other runs', so it takes the full sample even in a run's report."""
    section = Section(
        "training",
        "Training",
        {label: training_record(Evaluation(run.vae, run.load_data()), run.metrics) for label, run in runs.items()},
        [Curve("loss", from_zero=False), Curve("kl"), Curve("beta")],
        "the weights of step {best_step} give a test −ELBO of {negative_elbo} nats per observation.",
    )
    if twins:
        eavae, twin = (section.results[label]["per_dimension"] for label in twins)
        advantage = labelled(twin - eavae, f"−ELBO of {twins[1]} minus that of {twins[0]} (nats per dimension)")
        section.comparison = xr.Dataset({"advantage": advantage})
    return section


def _find_twins(runs: dict[str, Run]) -> Sequence[str]:
    """The labels of the first EA-VAE and plain VAE that can be compared, if there are any."""
    scaled = [label for label, run in runs.items() if run.vae.scale.count]
    plain = [label for label in runs if label not in scaled]
    return next(((a, b) for a in scaled for b in plain if not why_incomparable(runs[a], runs[b])), ())


def _advice_on_blanks(run: Run, runs: dict[str, Run]) -> str:
    if not any(each.vae.scale.count for each in runs.values()):
        return "No plain VAE does. Try an EA-VAE, such as lognormal-normal."
    if not run.vae.scale.count:
        return "That is the failure that the EA-VAE's scale latent is there to cure."
    if run.vae.architecture.learns("s"):
        return "Its prior of s is learned, so that is right if nothing in the data is faint, as in most tables."
    training = "Try more --steps" if run.settings.plan.fading else "Train a new run with --fading 0.25"
    return f"{training}. If encode --refine gives a blank as narrow a posterior, try --learn-prior s."
