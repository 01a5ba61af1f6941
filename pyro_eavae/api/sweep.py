"""`sweep`: train several variants of a model, each from several seeds, side by side."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from pyro_eavae.api.launch import Options, make_model, train_one
from pyro_eavae.data.dataset import Data, without_leaks
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import locked
from pyro_eavae.progress import progress_bar
from pyro_eavae.runs import workers
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.manifest import own_code_digest
from pyro_eavae.runs.resume import PLAN_OPTIONS, plan_run
from pyro_eavae.runs.run import Run
from pyro_eavae.settings import given

log = logging.getLogger(__name__)

MOST_SEEDS, MOST_JOBS, LONGEST_FOLDER_NAME = 1000, 1000, 100
SET_BY_THE_SWEEP = {"data", "out", "resume", "overwrite", "variant"}


def sweep(
    data: Data,
    variants: Mapping[str, Mapping[str, Any]],
    *,
    seeds: int | Sequence[int] = 3,
    jobs: int | None = None,
    out: str | Path | None = None,
    **options: Any,
) -> dict[str, list[Run]]:
    """Train each variant from each seed, and return the runs for `compare`.

    Called again with the same `out`, it keeps the finished runs, resumes the stopped ones, and adds any new variants
    and seeds. A run that fails is named in a warning and left out, and the others go on.

    Parameters
    ----------
    data : Data
        The data of every run.
    variants : dict
        From each variant's name to a dict of its arguments for `build` and `fit`. They may hold your own
        distributions, modules and classes, of which each run trains a copy. In place of `model`, `init` may name a run
        folder to go on from. A `seed` is added to each of the `seeds`.
    seeds : int or list of int, default 3
        A number of seeds, counted from 0, or the seeds themselves.
    jobs : int, optional
        How many runs train at once, or -1 for one on each core. They share out the threads and the GPUs.
        The default is 1, or what `joblib.parallel_config` says.
    out : str or Path, optional
        The folder that gets a run folder `NAME-seedN` for each run. By default nothing is kept on disk.
    **options
        Arguments of `build` and `fit` for all variants, such as `steps`. A variant's own come first.

    Returns
    -------
    dict of str to list of Run
        Each variant's runs, in the order of the seeds.

    Raises
    ------
    EavaeError
        If `out` holds runs of a variant whose settings have since changed, or if every run fails.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> variants = {"scaled": dict(model="gamma-laplace"), "plain": dict(model="vae-laplace")}
    >>> runs = ea.sweep(data, variants, seeds=1, steps=20, detector=False, out="priors")
    >>> [run.path.name for run in runs["plain"]]
    ['plain-seed0']
    """
    if out is None:
        with TemporaryDirectory() as scratch:
            runs = sweep(data, variants, seeds=seeds, jobs=jobs, out=scratch, **{"keep_data": False} | options)
        for run in (run for each in runs.values() for run in each):
            run.path = None
        return runs
    if jobs not in (None, -1, *range(1, MOST_JOBS + 1)):
        raise UsageError(f"jobs: it must be from 1 to {MOST_JOBS:,}, or -1 for every core (got {jobs!r}).")
    chosen, seeds = _variants(variants, options), _seeds(seeds)
    planned = {
        Path(out, f"{_folder_name(name)}-seed{seed}"): its | {"seed": seed}
        for name, its in chosen.items()
        for seed in (its.get("seed", 0) + each for each in seeds)
    }
    data = without_leaks(data)  # once for all runs
    with locked(Path(out)):
        for name, its in chosen.items():
            _require_unchanged(data, its, Path(out), _folder_name(name))
        failures = _train_missing(data, planned, jobs)
        finished = {path: its for path, its in planned.items() if str(path) not in failures}
        if not finished:
            raise next(iter(failures.values()))
        runs = {}
        for path, its in finished.items():
            runs.setdefault(its["variant"], []).append(train_one(data, path, its))  # it is finished, and only loads
    return runs


def _variants(variants: Any, shared: Options) -> dict[str, Options]:
    is_table = isinstance(variants, Mapping) and all(isinstance(each, Mapping) for each in variants.values())
    if not (is_table and variants and all(name and isinstance(name, str) for name in variants)):
        raise UsageError('variants must give each name its options, such as {"gamma": dict(model="gamma-laplace")}.')
    if len({_folder_name(name).lower() for name in variants}) < len(variants):
        raise UsageError("Two variants would share a folder. Give them names that differ in their letters or digits.")
    chosen = {}
    for name, own in variants.items():
        options = given(shared) | given(dict(own))
        if taken := options.keys() & SET_BY_THE_SWEEP:
            raise UsageError(f"The variant {name} cannot set {min(taken)}: the sweep does that.")
        if "init" in options:
            options["init"] = Path(options["init"]).absolute()
        chosen[name] = options | {"variant": name}
    return chosen


def _seeds(seeds: int | Sequence[int]) -> Sequence[int]:
    if isinstance(seeds, int) and 1 <= seeds <= MOST_SEEDS:
        return range(seeds)
    if isinstance(seeds, Sequence) and seeds and all(isinstance(seed, int) and seed >= 0 for seed in seeds):
        return seeds
    raise UsageError(f"seeds: give a number from 1 to {MOST_SEEDS:,}, or a list of seeds (got {seeds!r:.60}).")


def _folder_name(variant: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", variant).strip("-.")[:LONGEST_FOLDER_NAME] or "variant"


def _require_unchanged(data: Data, options: Options, out: Path, name: str) -> None:
    """Refuse a variant that differs from the runs under its name, even if their seeds are not asked for now."""
    folders = {path.name.removeprefix(f"{name}-seed"): RunFolder(path) for path in out.glob(f"{name}-seed*")}
    if seeds := [seed for seed, folder in folders.items() if seed.isdecimal() and folder.has_weights]:
        folder = folders[min(seeds)]  # it stands for all, since each was checked when it was added
        vae, of_fit = make_model(data, options | {"seed": int(min(seeds))})
        if folder.read_manifest().code_digest not in (None, own_code_digest(vae)):
            raise UsageError(f"The run in {folder.path} has other settings: your own parts differ. Give another name.")
        choices = {key: value for key, value in of_fit.items() if key in PLAN_OPTIONS}
        plan_run(vae, data, choices, folder, of_fit.get("loss"))  # it refuses other settings, and other data


def _train_missing(data: Data, planned: dict[Path, Options], jobs: int | None) -> dict[str, EavaeError]:
    """Train the runs that are not finished, and return the failures by folder."""
    calls = {
        str(path): partial(_train_quietly, data, path.absolute(), options)  # a worker has its own working folder
        for path, options in planned.items()
        if not RunFolder(path).is_finished()
    }
    if jobs is not None:
        # joblib starts every worker at once, needed or not. A single run keeps two jobs, because with one job it would
        # train in this process, and its crash would end the sweep.
        jobs = min(jobs, max(2, len(planned)))
    failures, is_shown = {}, bool(calls) and log.isEnabledFor(logging.INFO)
    bar = progress_bar(
        desc="sweep", unit="run", total=len(planned), initial=len(planned) - len(calls), disable=not is_shown
    )
    with bar, closing(workers.make_all(calls, jobs)) as outcomes:
        for outcome in outcomes:
            bar.update()
            if outcome.error:
                failures[outcome.name] = outcome.error
                warn(f"{Path(outcome.name).name} failed, and is left out. {outcome.error}")
    return failures


def _train_quietly(data: Data, out: Path, options: Options) -> None:
    """The sweep has the one progress bar. Where there are several GPUs, each worker keeps to its own."""
    if options.get("device", "auto") in ("auto", "cuda") and (gpus := torch.cuda.device_count()) > 1:
        options = options | {"device": f"cuda:{workers.worker_number() % gpus}"}
    training_log = logging.getLogger("pyro_eavae.training")
    usual = training_log.level
    training_log.setLevel(logging.WARNING)
    try:
        train_one(data, out, options)
    finally:
        training_log.setLevel(usual)
