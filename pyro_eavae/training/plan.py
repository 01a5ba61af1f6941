"""How a model is trained: the optimiser's settings, and the schedules of its rate and of the KL weights."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from pyro_eavae.settings import Settings

UNFADED_SHARE = 0.15  # of the run, before faded copies count
WARM_UP_SHARE = 0.1  # of the run, in which a one-cycle rate rises to its peak
MOST_VALIDATED = 4096
USUAL_HOLD_AND_RAMP = {"hold": 0.1, "ramp": 0.1}


class Anneal(Settings):
    """The schedule of a KL weight β: constant at first, then annealed linearly, then constant again.

    Parameters
    ----------
    start : float, default 1
        β at the first step. It must be positive.
    end : float, default 1
        β once it has been annealed, and in every validation.
    hold : float, optional
        The share of the run for which β stays at `start`.
    ramp : float, optional
        The share of the run over which β then moves to `end`. If neither is given, each is 0.1, as in the text
        "START:END". If one is, the other is 0.

    Raises
    ------
    ValueError
        If a β is not positive, or `hold` and `ramp` add up to more than 1.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> schedule = ea.Anneal(start=10, end=1, hold=0.5, ramp=0.25)
    >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20, check_every=10, beta_s=schedule, detector=False)
    >>> run.metrics["beta_s"].tolist()
    [10.0, 1.0]
    """

    start: float = Field(default=1.0, gt=0, le=1e6)
    end: float = Field(default=1.0, gt=0, le=1e6)
    hold: float = Field(default=0.0, ge=0, le=1)
    ramp: float = Field(default=0.0, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _completed(cls, value: object) -> object:
        """Also take `4`, and `START:END` or `START:END:HOLD:RAMP`."""
        if isinstance(value, int | float | str):
            if len(parts := str(value).split(":")) not in (1, 2, 4):
                raise ValueError("write BETA, START:END or START:END:HOLD:RAMP")
            value = dict(zip(("start", "end", "hold", "ramp"), 2 * parts if len(parts) == 1 else parts))
        if isinstance(value, dict) and not value.keys() & {"hold", "ramp"}:
            return value if value.get("start", 1) == value.get("end", 1) else value | USUAL_HOLD_AND_RAMP
        return value

    @model_validator(mode="after")
    def _ends_in_time(self) -> Self:
        if self.hold + self.ramp > 1:
            raise ValueError("hold and ramp are shares of the run, and must not add up to more than 1")
        return self

    def at(self, progress: float) -> float:
        """β when this share of the run is done."""
        if progress >= self.hold + self.ramp:
            return self.end
        if progress <= self.hold:
            return self.start
        return self.start + (self.end - self.start) * (progress - self.hold) / self.ramp


class Plan(Settings):
    """Every setting of training, once the preset has filled in what the user left out. `fit` describes each.

    Every `check_every` steps, the model is validated on `check_images` observations, and saved. Training stops after
    `patience` validations without a better loss. `fading` is the share of each batch that the guide also sees faded.
    """

    steps: int = Field(ge=1, le=10**9)
    batch_size: int = Field(ge=1, le=2**20)
    learning_rate: float = Field(gt=0, le=10)
    rate_schedule: Literal["constant", "one-cycle"] = "one-cycle"
    weight_decay: float = Field(default=0.0, ge=0, le=1)
    clip_norm: float | None = Field(default=None, gt=0, le=1e12)
    beta_z: Anneal = Anneal()
    beta_s: Anneal = Anneal()
    fading: float = Field(default=0.0, ge=0, le=1)
    warm_start: bool = False
    check_every: int = Field(ge=1, le=10**6)
    check_images: int = Field(default=MOST_VALIDATED, ge=1)
    patience: int | None = Field(default=None, ge=1, le=10**9)
    seed: int = Field(default=0, ge=0, lt=2**32)
    tuned: bool = True

    def betas(self, step: int) -> tuple[float, float]:
        """The weights of z's and s's KLs in step 1 to `steps`. The last step has the final ones, however few."""
        return self.beta_z.at(step / self.steps), self.beta_s.at(step / self.steps)

    def weight_of_faded(self, step: int) -> float:
        """None at first: while the decoder draws nothing useful, faded images would teach the guide that s is 0."""
        return float(step > UNFADED_SHARE * self.steps)

    @property
    def final_betas(self) -> tuple[float, float]:
        return self.beta_z.end, self.beta_s.end

    def rate(self, step: int) -> float:
        """The learning rate. One cycle is a linear rise to `learning_rate`, and then half a cosine down to 0."""
        if self.rate_schedule == "constant":
            return self.learning_rate
        progress = (step - 0.5) / self.steps
        decay = max(0.0, progress - WARM_UP_SHARE) / (1 - WARM_UP_SHARE)
        return self.learning_rate * min(1.0, progress / WARM_UP_SHARE) * (1 + math.cos(math.pi * decay)) / 2
