"""`analyze`: the experiments that fit some runs, side by side."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import xarray as xr

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.analysis.fit import training_record
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.foreign import foreign_images, foreign_sources
from pyro_eavae.data.sources import data_root
from pyro_eavae.errors import warn
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.report.page import Report, Section, check_report_folder
from pyro_eavae.report.panels import Curve
from pyro_eavae.report.subjects import data_name, describe, label_runs, settings_of
from pyro_eavae.runs.comparison import find_twins
from pyro_eavae.runs.run import Run
from pyro_eavae.workflow.experiments import Experiment, select

log = logging.getLogger(__name__)

COLLAPSED = (
    "{label} has collapsed: no unit of z is informative. Try more --steps, a smaller --sigma, or annealing with "
    "--beta-z 0.01:1."
)
LEAST_BLANK_VARIANCE = 0.8
UNEXPLAINED = (
    "{label} does not explain a blank image away: its posterior variance there is {share:.2g} of the prior's, where 1 "
    "is right, so it is overconfident about faint images. {advice}"
)


def analyze(
    runs: Run | Sequence[Run],
    out: str | Path | None = None,
    *,
    only: Iterable[str | int] | str | int | None = None,
    substitutes: Mapping[str, str] | None = None,
) -> Report:
    """Run each experiment that fits, or `only` those with the given names or numbers, and save the report in `out`.

    `substitutes={"chestmnist": path}` names the x-rays to use as a foreign domain.
    """
    experiments = select(only)
    check_report_folder(out)
    report = analyze_labelled(label_runs(runs), experiments, substitutes or {})
    if out is not None:
        report.save(out)
    return report


def analyze_labelled(
    runs: dict[str, Run],
    experiments: Sequence[Experiment],
    substitutes: Mapping[str, str],
    probes: Mapping[str, Probe] | None = None,
) -> Report:
    """A caller that has `probes` of the runs passes them, so that no image is encoded twice."""
    sections = {
        experiment.name: Section(
            experiment.name,
            f"{experiment.number}. {experiment.title}",
            panels=experiment.panels,
            reading=experiment.reading,
            tabled=experiment.tabled,
        )
        for experiment in experiments
    }
    training = Section(
        "training",
        "Training",
        panels=[Curve("loss", from_zero=False), Curve("kl"), Curve("beta")],
        reading="the weights of step {best_step} give a test −ELBO of {negative_elbo} nats per image.",
    )
    summary, absent, collapsed = describe(runs), [], []
    unfit = defaultdict(list)
    for label, run in runs.items():
        data = run.load_data()
        probe = probes[label] if probes else make_probe(run.vae, data, substitutes)
        training.results[label] = training_record(probe, run.metrics)
        if not len(probe.informative):
            collapsed.append(label)
            summary.append(COLLAPSED.format(label=label))
            warn(summary[-1])
        elif (share := probe.blank_variance) < LEAST_BLANK_VARIANCE:
            summary.append(UNEXPLAINED.format(label=label, share=share, advice=_advice_on_blanks(run, runs)))
        for experiment in experiments:
            if unmet := experiment.unmet(probe):
                unfit[f"Experiment {experiment.number} ({experiment.name}) needs {unmet.what}"].append(label)
                continue
            log.info("%s: experiment %d (%s).", label, experiment.number, experiment.name)
            sections[experiment.name].results[label] = experiment.compute(probe)
        if "domains" in sections:
            if xrays := substitutes.get("chestmnist"):
                sections["domains"].notes = [f"The x-rays are {Path(xrays).name}, standing in for ChestMNIST."]
            missing = [name for name, source in _other_domains(data, substitutes).items() if not source]
            absent += [f"The domain {name} is not in the data root." for name in missing]
    if pair := find_twins(runs):
        _compare(pair, experiments, sections, training)
    shown = [section for section in (*sections.values(), training) if section.results]
    subject = " and ".join(runs) if len(runs) < 3 else f"{len(runs)} runs"
    title = f"{subject} on {', '.join(dict.fromkeys(map(data_name, runs.values())))}"
    facts = {"experiments": list(sections), "collapsed": collapsed, "runs": settings_of(runs)}
    skipped = [f"{reason}: not {' or '.join(labels)}." for reason, labels in unfit.items()]
    return Report(title, summary, shown, [*skipped, *dict.fromkeys(absent)], facts)


def make_probe(vae: EAVAE, data: Data, substitutes: Mapping[str, str]) -> Probe:
    return Probe(vae, data, cache(partial(foreign_images, data, _other_domains(data, substitutes))))


def _other_domains(data: Data, substitutes: Mapping[str, str]) -> dict[str, Source | None]:
    return foreign_sources(data, data.source.root if data.source else data_root(), substitutes)


def _advice_on_blanks(run: Run, runs: dict[str, Run]) -> str:
    if not any(each.vae.scale.count for each in runs.values()):
        return "No plain VAE does. Try an EA-VAE, such as lognormal-normal."
    if not run.vae.scale.count:
        return "That is the failure that the EA-VAE's scale latent is there to cure."
    training = "Try more --steps" if run.settings.plan.fading else "Train a new run with --fading 0.25"
    return f"{training}, or refine each posterior with encode --refine."


def _compare(
    pair: tuple[str, str], experiments: Sequence[Experiment], sections: dict[str, Section], training: Section
) -> None:
    for experiment in experiments:
        section = sections[experiment.name]
        if experiment.compare and all(label in section.results for label in pair):
            section.comparison = experiment.compare(*(section.results[label] for label in pair))
    scaled, plain = (training.results[label]["negative_elbo_per_pixel"] for label in pair)
    advantage = labelled(plain - scaled, f"−ELBO of {pair[1]} minus that of {pair[0]} (nats per pixel)")
    training.comparison = xr.Dataset({"advantage": advantage})
