"""`restore`: measure the noise, fit a model to the noisy pictures, restore them, and write the results."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, model_validator

from pyro_eavae.api.build import build
from pyro_eavae.api.fit import fit
from pyro_eavae.data.formats.frames import Kind
from pyro_eavae.data.formats.io import output_names, write_restored
from pyro_eavae.devices import keep_freed_memory, seeded
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import PAGE_FILE, RESULTS_FILE, Outputs, digest, holds_run, is_our_output, locked
from pyro_eavae.models.config import MOST_SCALES
from pyro_eavae.models.priors import split_name
from pyro_eavae.progress import progress_bar
from pyro_eavae.report.page import Report
from pyro_eavae.report.restoration import Page
from pyro_eavae.restoration.model import as_data, sample_patches, start_from_the_powers
from pyro_eavae.restoration.pictures import Input, find_inputs, is_path
from pyro_eavae.restoration.planes import Camera
from pyro_eavae.restoration.result import Restoration, restore_picture
from pyro_eavae.restoration.tiling import SIDE
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.run import Run, load
from pyro_eavae.settings import Settings

log = logging.getLogger(__name__)

RUN_FOLDER = "run"
FEWEST_TO_LEARN = 64**2  # pixels that were seen, over all pictures
SCALES = 8
# The patches are in units of their noise, so σ is 1. A run with this network is known as one that can restore.
ARCHITECTURE: dict[str, Any] = {"network": "orthogonal", "encoder": "wiener", "hidden": (64,), "sigma": 1.0}
TRAINING: dict[str, Any] = {"batch_size": 256, "learning_rate": 1e-2, "clip_norm": 100, "check_every": 200}
TRAINING |= {"fading": 0, "warm_start": False, "detector": False}


class RestoreSettings(Settings):
    sigma: float | None = Field(default=None, ge=1e-30, le=1e30)
    gain: float | None = Field(default=None, ge=1e-30, le=1e30)
    offset: float = Field(default=0, ge=-1e30, le=1e30)
    read_noise: float = Field(default=0, ge=0, le=1e30)
    floats: bool = False
    # These three have no part in the result.
    overwrite: bool = Field(default=False, exclude=True)
    device: str = Field(default="auto", exclude=True)
    figure_format: Literal["svg", "pdf", "png"] = Field(default="svg", exclude=True)
    second_pass: bool = True
    model: str = "lognormal-normal"
    scales: int | None = Field(default=None, ge=1, le=MOST_SCALES)
    steps: int = Field(default=600, ge=1, le=10**7)
    seed: int = Field(default=0, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _check(self) -> Self:
        split_name(self.model)  # which refuses an unknown name
        if self.gain is None and self.model_fields_set & {"offset", "read_noise"}:
            raise ValueError("--offset and --read-noise describe a camera, and need its --gain too.")
        if self.gain and self.sigma:
            raise ValueError("Give --sigma for a constant noise or --gain for a camera's, and not both.")
        return self

    @property
    def camera(self) -> Camera | None:
        if self.sigma:
            return Camera(0, 0, self.sigma)
        return Camera(self.gain, self.offset, self.read_noise) if self.gain else None


class Restorations(list[Restoration]):
    """The list that `restore` returns. Its `report` is the page, whose section "checks" has `figures` and a `table`."""

    report: Report


def restore(
    pictures: Any,
    *,
    run: Run | str | Path | None = None,
    sigma: float | None = None,
    gain: float | None = None,
    offset: float | None = None,
    read_noise: float | None = None,
    masks: Any = None,
    out: str | Path | None = None,
    floats: bool = False,
    overwrite: bool = False,
    second_pass: bool = True,
    model: str | None = None,
    scales: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
    figure_format: str = "svg",
) -> Restorations:
    """Clean noisy pictures and fill their holes, with an sd for every pixel. No clean example is needed.

    Parameters
    ----------
    pictures : list of arrays, files or folders
        An array is (H, W), (H, W, C) or a stack of frames, in any units. NaN is missing.
    run : Run, str or Path, optional
        The run of an earlier call, or its folder. Nothing is then trained.
    sigma : float, optional
        The sd of a constant noise, in the pictures' units. By default the noise is measured.
    gain : float, optional
        A camera's units for each photon. The variance is then `gain * (value - offset) + read_noise**2`.
    offset : float, default 0
        The camera's value without light.
    read_noise : float, default 0
        Its sd without light, in the pictures' units.
    masks : array, list of arrays, file or folder, optional
        True, or white, where a pixel was seen: one mask for all pictures, or one for each.
    out : str or Path, optional
        A folder for the pictures, their sds, a page and the run. By default nothing is written.
    floats : bool, default False
        Always write floats. By default they are written where rounding would lose a real share of the gain.
    overwrite : bool, default False
        Replace what a call with other pictures or options wrote in `out`.
    second_pass : bool, default True
        False gives the model's own posterior, without sharing among similar patches. It is quicker and rougher.
    model : str, default "lognormal-normal"
        The model to train.
    scales : int, default 8
        Its number of scales.
    steps : int, default 600
        Of training.
    seed : int, default 0
        It fixes the training.
    device : str or torch.device, default "auto"
        Where the model trains and restores: "auto", "cpu", "cuda" or "cuda:N". A `Run` works where its model is.
    figure_format : {"svg", "pdf", "png"}, default "svg"
        Of the files in `figures/`.

    Returns
    -------
    list of Restoration
        One for each picture or stack. One that cannot be restored keeps its place, with an `error`.
        The list's `report` is the page.

    Raises
    ------
    EavaeError
        If an option is wrong, `out` holds another result, or no picture can be restored.

    Examples
    --------
    >>> import numpy as np
    >>> import pyro_eavae as ea
    >>> clean = np.tile(np.arange(80.0), (64, 1))
    >>> (result,) = ea.restore([np.random.default_rng(0).normal(clean, 5)], steps=20)
    >>> bool(np.std(result.mean - clean) < 2)
    True
    """
    noise = {"sigma": sigma, "gain": gain, "offset": offset, "read_noise": read_noise}
    training = {"model": model, "scales": scales, "steps": steps, "seed": seed}
    files = {"floats": floats, "overwrite": overwrite, "figure_format": figure_format}
    settings = RestoreSettings.checked(**noise, **training, **files, second_pass=second_pass, device=str(device))
    page = Page()
    results = Restorations(restore_each(pictures, masks, run, None if out is None else Path(out), settings, page))
    results.report = page.report(settings)
    return results


class RestoredFolder:
    """Where `restore` writes a mean and an sd for each input. It refuses at once if one of them may not be written."""

    def __init__(self, path: Path, sources: Sequence[Input], settings: RestoreSettings, run: Run | None) -> None:
        self.path, self.floats = path, settings.floats
        relatives = list(dict.fromkeys(source.relative for source in sources))
        self.names = dict(zip(relatives, output_names(relatives)))
        given = [each for source in sources for each in (source.content, source.mask)]
        arrays = [np.asarray(each) if isinstance(each, Image.Image) else each for each in given if not is_path(each)]
        self.recipe = digest([settings, arrays, [str(source.mask) for source in sources]])
        origin = ["restore", settings, run and run.vae, relatives, arrays]
        self.outputs = Outputs(origin, filter(is_path, given), settings.overwrite)
        pictures = [path / name for kinds in self.names.values() for name in kinds.values()]
        self.outputs.check(path / PAGE_FILE, path / RESULTS_FILE, *pictures)
        earlier = RunFolder(path / RUN_FOLDER)
        is_ours = holds_run(earlier.path) and earlier.read_manifest().architecture.network == ARCHITECTURE["network"]
        if run is None and not is_ours and (earlier.path.is_file() or any(earlier.path.glob("[!.]*"))):
            raise UsageError(f"{earlier.path} exists, and is not a run that restore made. Give another --out.")

    def write(self, source: Input, results: Sequence[Restoration]) -> None:
        paths = {kind: self.path / name for kind, name in self.names[source.relative].items()}
        needs_floats = is_path(source.content) and any(result.restored.needs_floats for result in results)
        kind: Kind = "float" if self.floats or needs_floats else "same"
        recipe = digest([self.recipe, (run := results[0].run) and run.vae])
        means, sds = zip(*(result.restored[1:] for result in results))
        for each, values in ((kind, means), ("sd", sds)):
            with self.outputs.writing(paths[each]) as scratch:
                if is_path(source.content):
                    write_restored(scratch, source.content, values, each, recipe)
                else:  # an array has no format to keep
                    with scratch.open("wb") as stream:
                        np.save(stream, results[0].restored.picture.layout.stored(values[0]))
        superseded = paths["same" if kind == "float" else "float"]
        if superseded != paths[kind] and is_our_output(superseded):
            superseded.unlink()
        if needs_floats and not self.floats:
            warn(f"{paths[kind]} holds floats, since rounding to its input's type would lose much of the gain.")


def restore_each(
    pictures: Any, masks: Any, run: Run | str | Path | None, out: Path | None, settings: RestoreSettings, page: Page
) -> Iterator[Restoration]:
    """Each is written before the next is read, so a caller who lets them go needs memory for one file only."""
    run = None if run is None else _checked_run(run, settings)
    sources = find_inputs(pictures, masks, out)
    keep_freed_memory()
    with locked(out) if out else nullcontext():
        folder = RestoredFolder(out, sources, settings, run) if out else None
        run = run or _train(sources, settings, out / RUN_FOLDER if out else None)
        is_quiet = not log.isEnabledFor(logging.INFO)
        for source in progress_bar(sources, desc="restoring", unit=" inputs", disable=is_quiet):
            for result in _restore(source, run, settings, folder):
                if result.error and len(sources) == 1:
                    raise EavaeError(f"{result.name}: {result.error}")
                if result.error:
                    warn(f"{result.name} was not restored. {result.error}")
                elif result.doubts:
                    warn(f"{result.name}: {'; '.join(result.doubts)}.")
                page.add(result.name.replace(source.name, source.relative.as_posix(), 1), result)
                yield result
        if not page.numbers:
            raise EavaeError(f"No picture can be restored. {page.skipped[0]}")
        if folder:
            page.report(settings).write(folder.path, folder.outputs, figure_format=settings.figure_format)


def _checked_run(run: Run | str | Path, settings: RestoreSettings) -> Run:
    if unused := settings.model_fields_set & {"model", "scales", "steps"}:
        raise UsageError(f"{min(unused)} is for training, and with a run nothing is trained.")
    run = run if isinstance(run, Run) else load(run, settings.device)
    if run.settings.architecture.network != ARCHITECTURE["network"]:
        raise UsageError(f"{run.path or 'This run'} was not made by restore. Leave out --run.")
    return run


def _train(sources: Sequence[Input], settings: RestoreSettings, out: Path | None) -> Run | None:
    log.info("Measuring the noise.")
    patches, seen = [], 0
    with seeded(settings.seed):
        for source in sources:
            with suppress(EavaeError):  # it is reported when its turn comes to be restored
                for picture in (pictures := list(source.measured(settings.camera))):
                    if frames := [frame for frame in picture.noisy_frames() if frame.needs_model]:
                        patches.append(sample_patches(frames, 1 / len(sources) / len(pictures)))
                        seen += sum(int(frame.seen.any(0).sum()) for frame in frames)
        if not patches:  # nothing has noise or holes
            return None
        if seen < FEWEST_TO_LEARN:
            raise EavaeError(
                f"{seen:,} pixels were seen, which is too few to learn from: it takes {FEWEST_TO_LEARN:,}. Add more "
                "pictures, or give the --run of larger ones. If there is a mask, is it inverted?"
            )
        data = as_data(torch.cat(patches))
    has_scale = split_name(settings.model)[0] != "vae"
    scales = settings.scales or (SCALES if has_scale else 1)
    latents = SIDE**2 + has_scale * scales
    vae = build(settings.model, data, latents=latents, scales=scales, seed=settings.seed, **ARCHITECTURE)
    start_from_the_powers(vae, data.train[:])
    chosen = settings.model_dump(include={"steps", "seed"})
    return fit(vae, data, out=out, overwrite=True, device=settings.device, **chosen, **TRAINING)


def _restore(
    source: Input, run: Run | None, settings: RestoreSettings, folder: RestoredFolder | None
) -> list[Restoration]:
    results = [Restoration(source.name, run)]
    try:
        results = [restore_picture(picture, run, settings.second_pass) for picture in source.measured(settings.camera)]
        if folder:
            folder.write(source, results)
    except EavaeError as error:
        return [replace(result, error=str(error)) for result in results]
    return results
