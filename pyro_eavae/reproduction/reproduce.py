"""`reproduce`: train what is missing, run the experiments, and judge the paper's claims."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import xarray as xr

from pyro_eavae.api.analyze import experiment_section, experiments_report
from pyro_eavae.api.build import build
from pyro_eavae.api.fit import fit
from pyro_eavae.api.launch import source_for
from pyro_eavae.api.sweep import sweep
from pyro_eavae.data.dataset import Data, MissingData, Source
from pyro_eavae.data.datasets.natural import PAPER_FILE, scene_files
from pyro_eavae.data.sources import NAMED, data_root, load_source
from pyro_eavae.devices import pick_device
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.report.experiments import select, split_at_commas
from pyro_eavae.report.page import Report, report_folder
from pyro_eavae.reproduction.claims import CLAIMS, Control, judge
from pyro_eavae.reproduction.page import make_page
from pyro_eavae.reproduction.studies import ORIGINALS, STUDIES, Study

log = logging.getLogger(__name__)

MOST_SEEDS = 100


def reproduce(
    out: str | Path = "runs/reproduction",
    *,
    preset: str = "quick",
    only: Iterable[str | int] | str | None = None,
    seeds: int | Sequence[int] = 1,
    jobs: int | None = None,
    root: str | Path | None = None,
    substitutes: Mapping[str, str] | None = None,
    device: str = "auto",
    steps: int | None = None,
    overwrite: bool = False,
    figure_format: str = "svg",
) -> Report:
    """Redo the paper: train each study's models as a sweep, run the experiments, and judge each claim.

    Parameters
    ----------
    out : str or Path, default "runs/reproduction"
        Holds the page and the runs. Finished runs there are reused, and unfinished ones resumed.
    preset : {"quick", "long", "paper"}, default "quick"
        How large the models are, and how long they train.
    only : str or list, optional
        Studies, such as "mnist", and experiments by name or number. The default is all.
    seeds : int or list of int, default 1
        How many seeds, or which.
    jobs : int, optional
        How many runs train at once, as in `sweep`.
    root : str or Path, optional
        Holds the named data sets. The default is `$EAVAE_DATA`, or "data".
    substitutes : dict, optional
        Other data to stand in for "patches", "chestmnist" or "chestmnist-64".
    device : str, default "auto"
        Where to train.
    steps : int, optional
        Cut every run to this many steps, for a dry run.
    overwrite : bool, default False
        Whether to replace a page in `out` that was made with other options. Runs are never replaced.
    figure_format : {"svg", "pdf", "png"}, default "svg"
        Of the files in `figures/`.

    Returns
    -------
    Report
        `report.facts["claims"]` has a row for each claim, with its figures and its verdict.

    Raises
    ------
    UsageError
        If a study, an experiment or a preset is unknown, or `out` holds another result.

    Examples
    --------
    Without van Hateren's scenes or the paper's patches, the patch study is not run:

    >>> import warnings
    >>> import pyro_eavae as ea
    >>> with warnings.catch_warnings(action="ignore"):
    ...     report = ea.reproduce("out", only="patches", root="no-data")
    >>> {row["verdict"] for row in report.facts["claims"]}
    {'not run'}
    """
    if preset not in ("quick", "long", "paper"):
        raise UsageError(f"reproduce takes the preset quick, long or paper, not {preset!r}.")
    if not 0 < (seeds if isinstance(seeds, int) else len(seeds)) <= MOST_SEEDS:
        raise UsageError(f"--seeds takes a count from 1 to {MOST_SEEDS}, or a list such as 0,1,2.")
    seeds = list(range(seeds) if isinstance(seeds, int) else dict.fromkeys(seeds))
    studies, root = _chosen(only, preset), data_root(root)
    stand_ins = _stand_ins(substitutes or {}, root)
    xrays = stand_ins.get("chestmnist")
    pick_device(device)
    facts: dict[str, Any] = {"preset": preset, "steps": steps, "seeds": seeds, "substitutes": stand_ins}
    training = {"device": device, "fading": 0, "detector": False}
    with report_folder(out, ["reproduce", facts, studies, root], overwrite, figure_format=figure_format) as outputs:
        data_sets, skipped = _load(studies, preset, root, stand_ins)
        reports: dict[str, list[Report]] = {}
        for study in (study for study in studies if study.name in data_sets):
            log.info("The study %s.", study.name)
            variants, folder = study.variants(preset), Path(out, "runs", preset, study.name)
            runs = sweep(data_sets[study.name], variants, seeds=seeds, jobs=jobs, out=folder, steps=steps, **training)
            if failed := [label for label in variants if len(runs.get(label, ())) < len(seeds)]:
                skipped.append(f"{study.name}: {' and '.join(failed)} failed in training.")
                continue
            for of_one_seed in (dict(zip(runs, each)) for each in zip(*runs.values())):
                evaluations = {label: Evaluation(run.vae, run.load_data(), xrays) for label, run in of_one_seed.items()}
                reports.setdefault(study.name, []).append(
                    experiments_report(of_one_seed, evaluations, study.experiments)
                )
        control = _controls(data_sets, preset, seeds[0], xrays, training)
        for kind, is_extra in (("claims", False), ("extras", True)):
            facts[kind] = [judge(claim, reports, preset, control) for claim in CLAIMS if claim.is_extra == is_extra]
        report = make_page(reports, skipped, facts)
        report.write(out, outputs, figure_format=figure_format)
    return report


def _load(
    studies: Sequence[Study], preset: str, root: str, stand_ins: dict[str, str]
) -> tuple[dict[str, Data], list[str]]:
    """Each study's data, and what is missing. It comes first, so that the user hears of that before the training."""
    load_once, data_sets, missing = cache(load_source), {}, []
    for study in studies:
        try:
            data_sets[study.name] = load_once(_source(study, preset, root, stand_ins))
        except MissingData as error:
            missing.append(f"{study.name}: {error} Or name a --substitute.")
            warn(missing[-1])
    return data_sets, missing


def _controls(
    data_sets: dict[str, Data], preset: str, seed: int, xrays: str | None, training: dict[str, Any]
) -> Control:
    """Results of models that have learned nothing: they have any warm start, and then one step of training."""

    @cache
    def untrained(name: str, label: str) -> Evaluation:
        log.info("%s: the control of %s.", name, label)
        study, data = next(study for study in STUDIES if study.name == name), data_sets[name]
        vae = build(data=data, seed=seed, **study.variants(preset)[label])
        return Evaluation(fit(vae, data, steps=1, seed=seed, **training).vae, data, xrays)

    @cache
    def control(name: str, label: str, number: int) -> xr.Dataset:
        section, _ = experiment_section(number, {label: untrained(name, label)})
        return section.results.get(label, xr.Dataset())

    return control


def _chosen(only: Iterable[str | int] | str | None, preset: str) -> list[Study]:
    keys, names = split_at_commas(only), [study.name for study in STUDIES]
    try:
        numbers = set(select([key for key in keys if key not in names]))
    except UsageError as error:
        raise UsageError(f"{error} Or give a study: {', '.join(names)}.") from None
    usual = [study for study in STUDIES if not (study.is_slow and preset == "quick")]
    studies = [study for study in STUDIES if study.name in keys] or usual
    narrowed = [study._replace(experiments=tuple(sorted(numbers.intersection(study.experiments)))) for study in studies]
    if not (chosen := [study for study in narrowed if study.experiments]):
        raise UsageError("None of those experiments is run in those studies.")
    return chosen


def _stand_ins(substitutes: Mapping[str, str], root: str) -> dict[str, str]:
    if unknown := set(substitutes) - set(ORIGINALS):
        raise UsageError(f"Only {', '.join(ORIGINALS)} take a substitute, not {unknown.pop()!r}.")
    for name, path in substitutes.items():
        if name != "patches" and not Path(path).is_file():
            raise UsageError(f"The substitute {path} is not a file.")
    has_only_scenes = not Path(root, PAPER_FILE).is_file() and scene_files(Path(root, "vanhateren"))
    return ({"patches": NAMED + "vanhateren"} if has_only_scenes else {}) | dict(substitutes)


def _source(study: Study, preset: str, root: str, stand_ins: dict[str, str]) -> Source:
    if study.data == "patches":
        return source_for(preset, stand_ins.get("patches", NAMED + "paper-patches"), root)
    if study.data == "chestmnist-64":
        return source_for(preset, NAMED + "chestmnist", root, size=64, substitute=stand_ins.get(study.data))
    substitute = stand_ins.get("chestmnist") if study.data.endswith("chestmnist") else None
    return source_for(preset, NAMED + study.data, root, substitute=substitute)
