"""A restored picture."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyro_eavae.devices import seeded
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.restoration.doubts import doubts_about
from pyro_eavae.restoration.frames import Restorer
from pyro_eavae.restoration.noise import Noise
from pyro_eavae.restoration.pictures import Picture
from pyro_eavae.restoration.residue import doubts_from, summarise
from pyro_eavae.runs.run import Run


class Restored(NamedTuple):
    """A picture, with its posterior's `mean` and `std` as (F, C, H, W)."""

    picture: Picture
    mean: np.ndarray
    std: np.ndarray
    restorer: Restorer


@dataclass(frozen=True, eq=False)
class Restoration:
    """One picture or stack. `mean` and `std` are floats, shaped like it and in its units.

    `noise[frame][channel]` is the noise that was assumed, `checks` measures what was removed, and `doubts` says in
    words which checks failed. If the picture could not be restored, `error` says why, and `mean` and `std` raise it.
    """

    name: str
    run: Run = field(repr=False)
    noise: list[list[Noise]] = field(default_factory=list, repr=False)
    checks: dict[str, float] = field(default_factory=dict, repr=False)
    doubts: list[str] = field(default_factory=list)
    error: str | None = None
    _restored: Restored | None = field(default=None, repr=False)

    @property
    def restored(self) -> Restored:
        if self._restored is None:
            raise EavaeError(f"{self.name} was not restored. {self.error}")
        return self._restored

    @property
    def mean(self) -> np.ndarray:
        return self.restored.picture.layout.stored(self.restored.mean)

    @property
    def std(self) -> np.ndarray:
        return self.restored.picture.layout.stored(self.restored.std)

    @property
    def sigma(self) -> float:
        """The noise's sd at the picture's mean level: the median over its frames and channels."""
        sds = [noise.sd for frame in self.noise for noise in frame if not noise.is_blank]
        return float(np.median(sds)) if sds else np.nan

    def draws(self, count: int = 1, seed: int = 0) -> np.ndarray:
        """Pictures (count, ...) that the noisy one could have come from. They have this `mean` and `std`."""
        if count < 1 or seed < 0:
            raise UsageError(f"count must be at least 1, and seed at least 0 (got {count} and {seed}).")
        picture, mean, std, restorer = self.restored
        frames = picture.noisy_frames(self.noise)
        with seeded(seed):
            fields = (np.stack([restorer.standard_draw(frame) for frame in frames]) for _ in range(count))
            return np.stack([picture.layout.stored(mean + std * each) for each in fields])


def restore_picture(
    picture: Picture, noises: list[list[Noise]], run: Run, second_pass: bool, progress: Callable[[int], object]
) -> Restoration:
    restorer = Restorer(run.vae, second_pass)
    mean, std = np.empty((2, *picture.pixels.shape), np.result_type(picture.pixels.dtype, np.float32))
    frames = picture.noisy_frames(noises)
    checks = summarise([restorer.restore(*each, progress) for each in zip(frames, mean, std)])
    for frame, its_mean, its_std in zip(picture.frames, mean, std):
        if frame.padding is not None:  # outside the scanned field there is nothing to guess
            np.copyto(its_mean, frame.pixels, where=frame.padding)
            np.copyto(its_std, 0, where=frame.padding)
    doubts = [*doubts_from(checks), *doubts_about(picture, noises, mean, run.vae, not np.isnan(checks["size"]))]
    return Restoration(picture.name, run, noises, checks, doubts, None, Restored(picture, mean, std, restorer))
