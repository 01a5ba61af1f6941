"""`sweep`: train several variants of a model, each from several seeds, side by side."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from pyro_eavae.api.fit import fit
from pyro_eavae.api.launch import Options, make_model
from pyro_eavae.data.dataset import Data, without_leaks
from pyro_eavae.devices import torch_defaults
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import FAILURES, Outputs, is_our_output, locked, without_paths
from pyro_eavae.progress import progress_bar
from pyro_eavae.runs import workers
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.manifest import FORMAT_VERSION, Provenance, short_digest
from pyro_eavae.runs.plan_run import own_constants, plan_run
from pyro_eavae.runs.run import Run, load_weights
from pyro_eavae.runs.run_data import same_data, settle_data
from pyro_eavae.settings import given

log = logging.getLogger(__name__)

MOST_SEEDS, MOST_JOBS, LONGEST_FOLDER_NAME = 1000, 1000, 100
SET_BY_THE_SWEEP = {"data", "out", "resume", "overwrite", "variant"}


class Sweep(dict[str, list[Run]]):
    """Each variant's runs. `failures` says, by the name of its folder, why each of the others failed."""

    failures: dict[str, str]


@torch_defaults()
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
        The data of every run. If `out` has runs, it must be theirs, and any files that were added are left out.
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
        If `out` holds runs of a variant whose settings have changed or runs of other data, or if every run fails.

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
            runs = sweep(data, variants, seeds=seeds, jobs=jobs, out=scratch, **options)
        for run in (run for each in runs.values() for run in each):
            run.path = None
        return runs
    if jobs not in (None, -1, *range(1, MOST_JOBS + 1)):
        raise UsageError(f"jobs: it must be from 1 to {MOST_JOBS:,}, or -1 for every core (got {jobs!r}).")
    chosen, seeds, out = _variants(variants, options), _seeds(seeds), Path(out)
    with locked(out):
        earlier = _earlier_runs(out)
        data, planned = _shared_data(data, earlier), {}
        for name, its in chosen.items():
            stem = _folder_name(name)
            if name in earlier:
                _require_unchanged(earlier[name], data, its)
                stem = Path(str(earlier[name].path)).name.rpartition("-seed")[0]
            for seed in (its.get("seed", 0) + each for each in seeds):
                planned[out / f"{stem}-seed{seed}"] = its | {"seed": seed}
        failures = _train_missing(data, planned, jobs)
        if len(failures) == len(planned):
            raise next(iter(failures.values()))
        runs = Sweep()
        runs.failures = _record_failures(out, failures)
        for path, its in planned.items():
            if path.name not in failures:
                runs.setdefault(its["variant"], []).append(_train(data, path, its))  # it is finished, and only loads
    return runs


def earlier_names(data: Data, variants: dict[str, Options], out: Path) -> dict[str, str]:
    """For each variant, the name under which `out` already has runs of its settings, or else its own.

    The command names a variant by the options that are swept, so a second value for an option changes the name.
    """
    earlier, names = _earlier_runs(out), {name: name for name in variants}
    data = _shared_data(data, earlier)
    for name in [name for name in variants if name not in earlier]:
        for other in [other for other in earlier if other not in names.values()]:
            with suppress(UsageError):
                _require_unchanged(earlier[other], data, variants[name])
                names[name] = other
                break
    return names


def _variants(variants: Any, shared: Options) -> dict[str, Options]:
    is_table = isinstance(variants, Mapping) and all(isinstance(each, Mapping) for each in variants.values())
    if not (is_table and variants and all(name and isinstance(name, str) for name in variants)):
        raise UsageError('variants must give each name its options, such as {"gamma": dict(model="gamma-laplace")}.')
    if len({_folder_name(name).lower() for name in variants}) < len(variants):
        raise UsageError("Two variants would share a folder. Give them names that differ in their letters or digits.")
    chosen = {}
    for name, its_options in variants.items():
        options = given(shared) | given(dict(its_options))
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
    name = re.sub(r"[^\w.=+-]+", "-", variant).strip("-.") or "variant"
    return name if len(name) <= LONGEST_FOLDER_NAME else f"{name[:LONGEST_FOLDER_NAME]}-{short_digest(variant)}"


def _earlier_runs(out: Path) -> dict[str, Provenance]:
    """One run of each variant. It stands for all, since each was checked when it was added."""
    earlier: dict[str, Provenance] = {}
    for folder in map(RunFolder, sorted(out.glob("*-seed*"))):
        with suppress(EavaeError):  # a damaged run fails when it is asked for
            if folder.is_resumable() and (name := folder.read_manifest().variant) and name not in earlier:
                earlier[name] = folder.read_provenance()
    return earlier


def _shared_data(data: Data, earlier: dict[str, Provenance]) -> Data:
    """That of the runs which are there already. One that went on from another run may have split it again."""
    first = min(earlier.values(), key=lambda run: run.settings.parent is not None, default=None)
    return same_data(first, data) if first else without_leaks(data)


def _require_unchanged(saved: Provenance, data: Data, options: Options) -> None:
    """Refuse a variant that differs from a run under its name, even if that run's seed is not asked for now."""
    vae, of_fit = make_model(data, options | {"seed": saved.settings.plan.seed})
    saved = saved.with_settings(format_version=FORMAT_VERSION)  # new seeds would get today's defaults, not the run's
    plan_run(vae, settle_data(vae, data, saved), of_fit, saved)
    if vae.parts.user_classes and saved.path:
        if saved.settings.own_constants not in (None, own_constants(vae)):
            raise UsageError(f"The run in {saved.path} has other settings: your parts' buffers or frozen weights.")
        load_weights(vae, RunFolder(saved.path).read_checkpoint().best, saved.path)


def _record_failures(out: Path, failures: dict[str, EavaeError]) -> dict[str, str]:
    """For `compare`, since a run that failed may have left no folder."""
    reasons = {name: without_paths(str(error)) for name, error in failures.items()}
    if reasons:
        Outputs(FAILURES).write(out / FAILURES, json.dumps(reasons, indent=2) + "\n")
    elif is_our_output(out / FAILURES):
        (out / FAILURES).unlink()
    return reasons


def _train_missing(data: Data, planned: dict[Path, Options], jobs: int | None) -> dict[str, EavaeError]:
    """Train the runs that are not finished, and return the failures by folder."""
    calls = {
        path.name: partial(_train_quietly, data, path.absolute(), options)  # a worker has its own working folder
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
                warn(f"{outcome.name} failed, and is left out. {outcome.error}")
    return failures


def _train_quietly(data: Data, out: Path, options: Options) -> None:
    """The sweep has the one progress bar. Where there are several GPUs, each worker keeps to its own."""
    if options.get("device", "auto") in ("auto", "cuda") and (gpus := torch.cuda.device_count()) > 1:
        options = options | {"device": f"cuda:{workers.worker_number(short_digest(str(out.parent)))[0] % gpus}"}
    training_log = logging.getLogger("pyro_eavae.training")
    usual = training_log.level
    training_log.setLevel(logging.WARNING)
    try:
        _train(data, out, options)
    finally:
        training_log.setLevel(usual)


def _train(data: Data, out: Path, options: Options) -> Run:
    vae, of_fit = make_model(data, options)
    return fit(vae, data, out=out, resume=True, **of_fit)
