"""A restored picture."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyro_eavae.devices import seeded, torch_defaults
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.progress import progress_bar
from pyro_eavae.restoration.noise import Noise
from pyro_eavae.restoration.pictures import NoisyStack
from pyro_eavae.restoration.pipeline import LONG_WAIT, restore_frame, standard_draw
from pyro_eavae.restoration.residuals import check_residuals, warnings_about
from pyro_eavae.restoration.spikes import respect_readings
from pyro_eavae.runs.run import Run

BEARABLE_ROUNDING = 0.1  # the share by which rounding may add to the expected squared error: 0.4 dB


class Restored(NamedTuple):
    """A picture, and the posterior's `mean` and `std` as (F, C, H, W)."""

    picture: NoisyStack
    mean: np.ndarray
    std: np.ndarray

    @property
    def needs_floats(self) -> bool:
        """Whether rounding to the values that the file can store would lose a real share of the gain."""
        rounding_variance = max(frame.step for frame in self.picture.frames) ** 2 / 12
        is_noisy = np.array([[not channel.is_absent for channel in noise.channels] for noise in self.picture.noises])
        used = self.picture.seen & is_noisy[..., None, None]
        return bool(used.any() and rounding_variance > BEARABLE_ROUNDING * np.mean(np.square(self.std), where=used))


@dataclass(frozen=True, eq=False)
class Restoration:
    """What `restore` returns for one picture or stack.

    Parameters
    ----------
    name : str
        The file's path, or "picture 0" for the first array.
    run : Run or None
        The model that restored it. Pass it to `restore` as `run` to restore more pictures without training. None is
        trained if no picture has noise or holes.
    checks : dict of str to float, optional
        Measures of what was removed: its "size", and the "stripes" and the strongest "wave" in it. Noise gives about 1.
    doubts : list of str, optional
        Warnings: the reasons, if any, to trust the result and its error bars less.
    error : str, optional
        Why the picture could not be restored, or written. If it was not restored, `mean` and `std` raise this.
    _restored : Restored, optional
        What the properties read. `restore` fills it in.

    Examples
    --------
    >>> import numpy as np
    >>> import pyro_eavae as ea
    >>> noisy = np.random.default_rng(0).normal(np.arange(80), 5, (64, 80))
    >>> (result,) = ea.restore([noisy], steps=20)
    >>> result.mean.shape, round(result.sigma)
    ((64, 80), 5)
    """

    name: str
    run: Run | None = field(repr=False)
    checks: dict[str, float] = field(default_factory=dict, repr=False)
    doubts: list[str] = field(default_factory=list)
    error: str | None = None
    _restored: Restored | None = field(default=None, repr=False)

    @property
    def restored(self) -> Restored:
        """The picture as it was read, and the posterior by frame and channel."""
        if self._restored is None:
            raise EavaeError(f"{self.name} was not restored. {self.error}")
        return self._restored

    @property
    def mean(self) -> np.ndarray:
        """The posterior mean, as floats of the picture's shape and in its units. No-data values stay as they were."""
        return self.restored.picture.layout.stored(self.restored.mean)

    @property
    def std(self) -> np.ndarray:
        """The posterior sd of each pixel, shaped like `mean`. It is NaN at no-data values."""
        return self.restored.picture.layout.stored(self.restored.std)

    @property
    def noise(self) -> list[list[Noise]]:
        """How the noise grows with brightness, as `noise[frame][channel]`."""
        return [frame.channels for frame in self._restored.picture.noises] if self._restored else []

    @property
    def sigma(self) -> float:
        """The noise's sd at the picture's mean level, as the median over its frames and channels."""
        sds = [noise.sd for frame in self.noise for noise in frame if not noise.is_absent]
        return float(np.median(sds or 0)) if self._restored else np.nan

    @torch_defaults()
    def draws(self, count: int = 1, seed: int = 0) -> np.ndarray:
        """Draw clean pictures that the noisy one could have come from.

        Parameters
        ----------
        count : int, default 1
            How many.
        seed : int, default 0
            It fixes the draws.

        Returns
        -------
        numpy.ndarray
            (count, ...), with this `mean` and `std`. Pixels are correlated over one patch.

        Raises
        ------
        EavaeError
            If `count` is below 1, `seed` is negative, or the picture was not restored.

        Examples
        --------
        >>> import numpy as np
        >>> import pyro_eavae as ea
        >>> noisy = np.random.default_rng(0).normal(np.arange(80), 5, (64, 80))
        >>> ea.restore([noisy], steps=20)[0].draws(3).shape
        (3, 64, 80)
        """
        if count < 1 or seed < 0:
            raise UsageError(f"count must be at least 1, and seed at least 0 (got {count} and {seed}).")
        picture, mean, std = self.restored
        frames, vae = picture.noisy_frames(), self.run.vae if self.run else None
        with seeded(seed):
            fields = (np.stack([standard_draw(vae, frame) for frame in frames]) for _ in range(count))
            return np.stack([picture.layout.stored(mean + np.nan_to_num(std) * each) for each in fields])


def restore_picture(picture: NoisyStack, run: Run | None, second_pass: bool) -> Restoration:
    frames, vae = picture.noisy_frames(), run.vae if run else None
    if vae is None and any(frame.needs_model for frame in frames):
        raise EavaeError("It has changed since it was first read, when it needed no model.")
    mean, std = np.empty((2, *picture.pixels.shape), np.result_type(picture.pixels.dtype, np.float32))
    for number, frame in enumerate(progress_bar(frames, unit=" frames", delay=LONG_WAIT, leave=False)):
        mean[number], std[number] = restore_frame(vae, frame, second_pass)
        respect_readings(frame, picture.suspect[number], picture.real[number], (mean[number], std[number]))
    checks = check_residuals(frames, mean, std)
    warnings = warnings_about(picture, mean, checks, vae)
    for stored, its_mean, its_std in zip(picture.frames, mean, std):
        if stored.missing is not None:  # outside the measured field there is nothing to guess
            np.copyto(its_mean, stored.pixels, where=stored.missing)
            np.copyto(its_std, np.nan, where=stored.missing)
    return Restoration(picture.name, run, checks, warnings, None, Restored(picture, mean, std))
