"""`analyze`: the experiments that fit some runs, side by side; and the report that a new run gets."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import xarray as xr

from pyro_eavae.diagnostics.ppc import check_hidden
from pyro_eavae.diagnostics.variants import find_variants, runs_of, why_incomparable
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.experiments.contrast import first_look
from pyro_eavae.experiments.domains import other_domains
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.experiments.training import training_record
from pyro_eavae.infer.log_density import CannotApply
from pyro_eavae.report.experiments import EXPERIMENTS, NAMES, select
from pyro_eavae.report.page import Report, report_folder
from pyro_eavae.report.panels import Curve, Pictures
from pyro_eavae.report.ppc import hidden_section
from pyro_eavae.report.section import Section
from pyro_eavae.report.subjects import data_name, describe, settings_of
from pyro_eavae.runs.run import Run

log = logging.getLogger(__name__)

RUN_EXPERIMENTS, RUN_IMAGES, RUN_HIDDEN = (1, 2, 3), 1000, 128
LEAST_BLANK_VARIANCE = 0.8
AGAINST_COLLAPSE = "Try more --steps, a smaller --sigma, or annealing with --beta-z 0.01:1."
LOOK = "the posterior's variance over the prior's is {blank} when blank, {faint} when faint and {clear} when clear."
LOSS = "the weights of step {best_step} give a test −ELBO of {negative_elbo} nats per observation."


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
    numbers, by_label, substitutes = select(only), runs_of(find_variants(runs)), substitutes or {}
    if unknown := set(substitutes) - {"chestmnist"}:
        raise UsageError(f"In analyze only chestmnist takes a substitute, not {unknown.pop()!r}.")
    models = {label: [run.vae, run.settings.data] for label, run in by_label.items()}
    origin = ["analyze", models, [NAMES[number] for number in numbers], substitutes]
    xrays = substitutes.get("chestmnist")
    with report_folder(out, origin, overwrite, figure_format=figure_format) as outputs:
        evaluations = {label: Evaluation(run.vae, run.load_data(), xrays) for label, run in by_label.items()}
        report = experiments_report(by_label, evaluations, numbers)
        report.write(out, outputs, figure_format=figure_format)
    return report


def run_report(runs: Sequence[Run]) -> Report:
    """A first look, the check that hides values, and the first three experiments, for a run and perhaps its twin."""
    by_label = runs_of(find_variants(runs))
    evaluations = {label: Evaluation(run.vae, run.load_data(), most=RUN_IMAGES) for label, run in by_label.items()}
    looks = {label: each.dataset(first_look(each)) for label, each in evaluations.items()}
    opening = Section("first-look", "A blank, a faint and a clear observation", looks, [Pictures("pictures")], LOOK)
    hidden, skipped = check_hidden(by_label, RUN_HIDDEN)
    report = experiments_report(by_label, evaluations, RUN_EXPERIMENTS, [opening, hidden_section(hidden)])
    report.skipped += skipped
    return report


def experiments_report(
    runs: dict[str, Run], evaluations: dict[str, Evaluation], numbers: Sequence[int], first: Sequence[Section] = ()
) -> Report:
    """The `first` sections, the experiments that have these numbers, and training. Runs go by their labels."""
    twins, sections, skipped = _find_twins(runs), [*first], []
    for number in numbers:
        section, omissions = experiment_section(number, evaluations, twins)
        sections.append(section)
        skipped += omissions
    sections = [*(section for section in sections if section.results), _training_section(runs)]
    summary = [_verdict(label, evaluation, runs) for label, evaluation in evaluations.items()]
    subject = " and ".join(runs) if len(runs) < 3 else f"{len(runs)} runs"
    title = f"{subject} on {', '.join(dict.fromkeys(map(data_name, runs.values())))}"
    collapsed = [label for label, evaluation in evaluations.items() if not len(evaluation.informative)]
    facts = {"experiments": [NAMES[number] for number in numbers], "collapsed": collapsed, "runs": settings_of(runs)}
    return Report(title, summary, sections, skipped, facts, about=describe(runs))


def experiment_section(
    number: int, evaluations: dict[str, Evaluation], twins: Sequence[str] = ()
) -> tuple[Section, list[str]]:
    """The results of the runs that an experiment fits, and what was left out."""
    name, experiment = NAMES[number], EXPERIMENTS[NAMES[number]]
    section = Section(name, f"{number}. {experiment.title}", {}, experiment.panels, experiment.reading)
    unfit, absent = defaultdict(list), []
    for label, evaluation in evaluations.items():
        if unmet := next((need for need in experiment.needs if not need.is_met(evaluation)), None):
            unfit[f"Experiment {number} ({name}) needs {unmet.what}."].append(label)
            continue
        log.info("%s: experiment %d (%s).", label, number, name)
        try:
            section.results[label] = evaluation.dataset(experiment.compute(evaluation))
        except CannotApply as reason:
            unfit[f"Experiment {number} ({name}): {reason}"].append(label)
        if name == "domains":
            absent += [domain for domain, source in other_domains(evaluation).items() if not source]
            if evaluation.xrays:
                section.notes = [f"The x-rays are {Path(evaluation.xrays).name}, standing in for ChestMNIST."]
    if experiment.compare and twins and section.results.keys() >= set(twins):
        section.comparison = xr.Dataset(experiment.compare(*(section.results[label] for label in twins)))
    skipped = [f"{reason} It was skipped for {' and '.join(labels)}." for reason, labels in unfit.items()]
    return section, [*skipped, *(f"The domain {domain} is not in the data root." for domain in dict.fromkeys(absent))]


def _training_section(runs: dict[str, Run]) -> Section:
    records = {label: xr.Dataset(training_record(run)) for label, run in runs.items()}
    panels = [Curve("loss", from_zero=False), Curve("kl"), Curve("beta")]
    return Section("training", "Training", records, panels, LOSS)


def _find_twins(runs: dict[str, Run]) -> Sequence[str]:
    """The labels of the first EA-VAE and plain VAE that can be compared, if there are any."""
    scaled = [label for label, run in runs.items() if run.vae.scale.count]
    plain = [label for label in runs if label not in scaled]
    return next(((a, b) for a in scaled for b in plain if not why_incomparable(runs[a], runs[b])), ())


def _verdict(label: str, evaluation: Evaluation, runs: dict[str, Run]) -> str:
    if not len(evaluation.informative):
        warn(verdict := f"{label} has collapsed: no unit of z is informative. {AGAINST_COLLAPSE}")
        return verdict
    share, noun = evaluation.blank_variance, "vector" if evaluation.is_vectors else "image"
    finding = f"a blank {noun} away: its guide's variance there is {share:.2g} of the prior's"
    if share >= LEAST_BLANK_VARIANCE:
        return f"{label} explains {finding}."
    advice = _advice_on_blanks(runs[label], runs)
    return f"{label} does not explain {finding}, where explaining away would leave all of it. {advice}"


def _advice_on_blanks(run: Run, runs: dict[str, Run]) -> str:
    if not any(each.vae.scale.count for each in runs.values()):
        return "No plain VAE does. Try an EA-VAE, such as lognormal-normal."
    if not run.vae.scale.count:
        return "That is the failure that the EA-VAE's scale latent is there to cure."
    if run.vae.architecture.learns("s"):
        return "Its prior of s is learned, so that is right if nothing in the data is faint, as in most tables."
    training = "Try more --steps" if run.settings.plan.fading else "Train a new run with --fading 0.25"
    return f"{training}. If encode --refine gives a blank as narrow a posterior, try --learn-prior s."
