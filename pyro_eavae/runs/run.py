"""A trained model with all that belongs to it, and `load`."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.sources import load_source, relocated
from pyro_eavae.devices import pick_device, seeded
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.priors import LATENT_PRIORS, SCALE_PRIORS, PriorSpec, split_name
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.runs.folder import CHECKPOINT, DETECTOR, WEIGHTS, RunFolder
from pyro_eavae.runs.manifest import Manifest


@dataclass(eq=False)
class Run:
    """`vae` has the best validation weights, `metrics` a row per check, and `path` is None if nothing was saved."""

    vae: EAVAE = field(repr=False)
    settings: Manifest = field(repr=False)
    preparation: Preparation = field(repr=False)
    metrics: pd.DataFrame = field(repr=False)
    path: Path | None = None
    _detector: dict[str, Tensor] = field(default_factory=dict, repr=False)
    _data: Data | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        """The model's name, with any swapped prior spelled out."""
        settings = self.settings.architecture
        scale, latent = split_name(settings.model)
        return "-".join(
            name if usual is None or (spec and spec == PriorSpec.of(usual)) else str(spec)
            for name, usual, spec in [
                (scale, SCALE_PRIORS[scale], settings.scale_prior),
                (latent, LATENT_PRIORS[latent], settings.latent_prior),
            ]
        )

    def load_data(self, root: str | Path | None = None) -> Data:
        """The run's data, prepared exactly as in training. `root` defaults to `EAVAE_DATA`, then to where it was."""
        if self._data is None or root is not None:
            if (source := self.settings.data.source) is None:
                raise EavaeError("This run was trained on tensors, which it cannot load again.")
            data = load_source(relocated(source, root), self.preparation)
            if (sizes := (len(data.train), len(data.val), len(data.test))) != self.settings.data.sizes:
                warn(f"The data has changed since training: its splits were {self.settings.data.sizes}, now {sizes}.")
            self._data = data
        return self._data


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    *,
    scale_prior: Distribution | None = None,
    latent_prior: Distribution | None = None,
) -> Run:
    """Open a run folder. It needs none of its data. A prior of your own class must be passed again."""
    folder = RunFolder(path)
    manifest = folder.read_manifest()
    if manifest.checks is not None:
        source, weights = WEIGHTS, folder.read_tensors(WEIGHTS)
        metrics, detector = folder.read_metrics(manifest.checks), folder.read_tensors(DETECTOR)
    elif folder.has(CHECKPOINT) and (state := folder.read_checkpoint()).history:
        warn(f"{path} stopped at step {state.step} of {manifest.plan.steps}. Finish it with `svi --resume --out`.")
        source, weights, metrics, detector = CHECKPOINT, state.best, pd.DataFrame(state.history), {}
    else:
        raise EavaeError(f"{path} stopped before its first checkpoint. Go on with `svi --resume --out {path}`.")
    vae = recreate(manifest.architecture, scale_prior, latent_prior)
    try:
        vae.load_state_dict(weights)
        vae.is_trained = True
    except RuntimeError:
        raise folder.damaged(source, "its weights do not fit the model in run.json") from None
    return Run(vae.to(pick_device(device)), manifest, folder.read_preparation(manifest), metrics, folder.path, detector)


def recreate(
    architecture: Architecture,
    scale_prior: Distribution | None = None,
    latent_prior: Distribution | None = None,
    seed: int = 0,
) -> EAVAE:
    """The untrained model that saved settings describe."""
    scale = _prior(architecture.scale_prior, scale_prior, "scale_prior") if architecture.scale_prior else None
    latent = _prior(architecture.latent_prior, latent_prior, "latent_prior")
    with seeded(seed):
        return EAVAE(architecture, scale, latent)


def _prior(saved: PriorSpec, passed: Distribution | None, argument: str) -> Distribution:
    if passed is None and saved.own:
        raise EavaeError(f"The run's {argument} is your own class, {saved}. Pass it again: load(path, {argument}=...).")
    if passed is not None and PriorSpec.of(passed) != saved:
        raise UsageError(f"The run was trained with {argument} {saved}, not {PriorSpec.of(passed)}.")
    return saved.create() if passed is None else passed
