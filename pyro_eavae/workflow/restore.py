"""`restore`: measure the noise, fit a model to the noisy pictures, restore them, and write the results."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from tqdm.auto import tqdm

from pyro_eavae.data.dataset import NOISY_PATCHES
from pyro_eavae.devices import keep_freed_memory, seeded
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.models.architecture import MOST_SCALES
from pyro_eavae.models.priors import split_name
from pyro_eavae.progress import progress_bar
from pyro_eavae.restoration import learning
from pyro_eavae.restoration.noise import Noise
from pyro_eavae.restoration.result import Restoration, restore_picture
from pyro_eavae.restoration.sources import Source, find_sources
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.run import Run, load
from pyro_eavae.settings import Settings, explaining_unknown_options
from pyro_eavae.workflow.fitting import fit
from pyro_eavae.workflow.restored_folder import RestoredFolder

log = logging.getLogger(__name__)

FEWEST_TO_LEARN = 64**2  # pixels that were seen, over all pictures
STEPS_BETWEEN_CHECKS = 200


class RestoreSettings(Settings):
    sigma: float | None = Field(default=None, ge=1e-30, le=1e30)
    second_pass: bool = True
    model: str = "lognormal-normal"
    scales: int | None = Field(default=None, ge=1, le=MOST_SCALES)
    steps: int | None = Field(default=None, ge=1, le=10**7)
    seed: int = Field(default=0, ge=0, lt=2**32)


@dataclass
class Survey:
    """What a first reading of a source found: the noise of each of its stacks, or why it cannot be restored."""

    source: Source
    noises: list[list[list[Noise]]] = field(default_factory=list)
    patches: list[Tensor] = field(default_factory=list)
    pixels: int = 0
    seen_pixels: int = 0
    error: str | None = None


@explaining_unknown_options
def restore(
    pictures: Any,
    *,
    run: Run | str | Path | None = None,
    sigma: float | None = None,
    masks: Any = None,
    out: str | Path | None = None,
    second_pass: bool = True,
    model: str | None = None,
    scales: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
) -> list[Restoration]:
    """Restore a list of arrays, or files and folders, with a model that is fitted to them. One result for each.

    - `run` is the run of an earlier call, or its folder. Nothing is then trained.
    - `sigma` is the noise's sd, in the pictures' units. By default it is measured, and may grow with brightness.
    - `masks` are True where a pixel was seen: one for each picture, or one for all, or a folder. NaN is missing too.
    - `out` is a folder for the pictures, their sds, the page and the run.
    - `second_pass=False` gives the model's own posterior, without the sharing among similar patches.
    - `model`, `scales`, `steps` and `seed` are those of the training.

    A picture that cannot be restored keeps its place in the list, with an `error`. If none can, that is raised.
    """
    settings = RestoreSettings.checked(
        sigma=sigma, second_pass=second_pass, model=model, scales=scales, steps=steps, seed=seed
    )
    job = Job(pictures, masks, run, out, settings)
    return list(job.results())


class Job:
    """Everything that can be refused is refused as the job is made, before the long work."""

    def __init__(
        self, pictures: Any, masks: Any, run: Run | str | Path | None, out: str | Path | None, settings: RestoreSettings
    ) -> None:
        split_name(settings.model)
        if run is not None and (unused := settings.model_fields_set & {"model", "scales", "steps"}):
            raise UsageError(f"{min(unused)} is for training, and with a run nothing is trained.")
        self.settings, self.run = settings, None if run is None else _restoring_run(run)
        self.sources = find_sources(pictures, masks, out)
        self.folder = None if out is None else RestoredFolder(Path(out), self.sources, trains=run is None)

    def results(self) -> Iterator[Restoration]:
        """Each is written before the next is read, so a caller who lets them go needs memory for one file only."""
        keep_freed_memory()
        log.info("Measuring the noise.")
        with seeded(self.settings.seed):
            surveys = [self._survey(source) for source in self.sources]
        _refuse_if_none(surveys)
        run = self.run = self.run or self._train(surveys)
        total = sum(survey.pixels for survey in surveys)
        is_quiet = not log.isEnabledFor(logging.INFO)
        with progress_bar(desc="restoring", total=total, unit="px", unit_scale=True, disable=is_quiet) as bar:
            for survey in surveys:
                for result in self._restore(survey, run, bar):
                    if result.error or result.doubts:
                        bar.clear()
                        warn(_warning(result))
                    if self.folder:
                        self.folder.note(result)
                    yield result
        if self.folder:
            self.folder.write_page(self.settings.model_dump(exclude_unset=True), run)

    def _survey(self, source: Source) -> Survey:
        survey = Survey(source)
        try:
            pictures = source.read()
            for picture in pictures:
                survey.noises.append(picture.noises(self.settings.sigma))
                frames = picture.noisy_frames(survey.noises[-1])
                survey.pixels += picture.pixels[:, 0].size
                frames = [frame for frame in frames if not frame.is_blank]
                survey.seen_pixels += sum(int(frame.seen.any(0).sum()) for frame in frames)
                if self.run is None:
                    survey.patches.append(learning.sample_patches(frames, 1 / len(self.sources) / len(pictures)))
        except EavaeError as error:
            return Survey(source, error=str(error))
        return survey

    def _train(self, surveys: Sequence[Survey]) -> Run:
        if (seen := sum(survey.seen_pixels for survey in surveys)) < FEWEST_TO_LEARN:
            raise EavaeError(
                f"{seen:,} pixels are too few to learn from: the pictures are too small, and need {FEWEST_TO_LEARN:,} "
                "between them. Add more pictures, or give the --run of larger ones."
            )
        settings, out = self.settings, self.folder.run_path if self.folder else None
        with seeded(settings.seed):
            data = learning.as_data(torch.cat([patches for survey in surveys for patches in survey.patches]))
        vae = learning.build_for(data, settings.model, settings.scales, settings.seed)
        steps, seed = settings.steps, settings.seed
        run = fit(
            vae, data, out=out, overwrite=True, device="cpu", steps=steps, check_every=STEPS_BETWEEN_CHECKS, seed=seed
        )
        if out:
            RunFolder(out).keep_data(data)
        return run

    def _restore(self, survey: Survey, run: Run, bar: tqdm) -> list[Restoration]:
        source = survey.source
        if survey.error:
            return [Restoration(source.name, run, error=survey.error)]
        try:
            pictures = source.read()
            if sum(picture.pixels[:, 0].size for picture in pictures) != survey.pixels:
                raise EavaeError("It changed while the model was training.")
            results = [
                restore_picture(picture, noises, run, self.settings.second_pass, bar.update)
                for picture, noises in zip(pictures, survey.noises)
            ]
            if self.folder:
                self.folder.write(source, results)
        except EavaeError as error:
            return [Restoration(source.name, run, error=str(error))]
        return results


def _restoring_run(run: Run | str | Path) -> Run:
    run = run if isinstance(run, Run) else load(run)
    if run.settings.data.like != NOISY_PATCHES:
        raise UsageError(f"{run.path or 'This run'} was not made by restore, so it cannot restore. Leave out --run.")
    return run


def _refuse_if_none(surveys: Sequence[Survey]) -> None:
    if all(survey.error for survey in surveys):
        first = f"{surveys[0].source.name}: {surveys[0].error}"
        raise EavaeError(first if len(surveys) == 1 else f"No picture can be restored. The first is {first}")


def _warning(result: Restoration) -> str:
    if result.error:
        return f"{result.name} was not restored. {result.error}"
    return f"{result.name}: {'; '.join(result.doubts)}."
