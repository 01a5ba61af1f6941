"""A trained model with all that belongs to it, and `load`."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from pyro_eavae.data.dataset import NOISY_PATCHES, Data
from pyro_eavae.data.inputs import Inputs, Preparer
from pyro_eavae.data.intensity import OutOfRange, Range
from pyro_eavae.data.ledger import Ledger, Past
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.sources import reload_source
from pyro_eavae.devices import pick_device
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.models.prior_parts import PriorLike
from pyro_eavae.models.priors import LATENT_PRIORS, SCALE_PRIORS, PriorSpec, split_name
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.models.weights import AnotherModel, restore, without_witness
from pyro_eavae.outputs import CHECKPOINT, DETECTOR, KEPT_DATA, WEIGHTS
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.manifest import Manifest
from pyro_eavae.runs.recreate import check_same_model, recreate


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
    _ledger: Ledger | None = field(default=None, repr=False)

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
        if self.settings.data.like == NOISY_PATCHES and self.path and (folder := RunFolder(self.path)).has(KEPT_DATA):
            self._data = self._data or folder.read_kept_data(self.preparation, self.settings.data.like)
        elif self._data is None or root is not None:
            if (source := self.settings.data.source) is None:
                raise EavaeError("This run was trained on tensors, which it cannot load again.")
            data = reload_source(source, root, Past(self.preparation, self._ledger, self._shape, is_reload=True))
            sizes = len(data.train), len(data.val), len(data.test)
            if self._ledger is None and sizes != self.settings.data.sizes:
                warn(
                    f"The data has changed since training: its splits were {self.settings.data.sizes}, now {sizes}. "
                    "Some of its test images may have been trained on."
                )
            self._data = data
        return self._data

    def prepare(
        self, pictures: Inputs, intensity_range: Range | None = None, out_of_range: OutOfRange | None = None
    ) -> Tensor:
        """Raw pictures, from files, folders, arrays or Pillow, as model inputs (N, C, H, W).

        For a patch model these are the whitened patches of each picture in turn, row by row.
        """
        return self._preparer(intensity_range, out_of_range).joined(pictures)

    def to_pixels(
        self,
        x: Tensor,
        pictures: Inputs | None = None,
        intensity_range: Range | None = None,
        out_of_range: OutOfRange | None = None,
    ) -> Tensor:
        """Model inputs or outputs (..., C, H, W) as pixels, with black at 0 and white at 1. It undoes `prepare`.

        Whitening drops each patch's mean. Pass the `pictures` that were prepared to get it back; else it is mid-grey.
        """
        x = torch.as_tensor(x).float().cpu()
        if tuple(x.shape[-3:]) != self._shape:
            raise UsageError(f"The model's images are {self._shape}, and these are {tuple(x.shape)}.")
        if pictures is None or self.preparation.kind != "patches":
            return self.preparation.undo(x)
        originals = self._preparer(intensity_range, out_of_range).raw_patches(pictures)
        if x.shape[-4:] != originals.shape:
            raise UsageError(f"The pictures give {len(originals)} patches, and x is {tuple(x.shape)}.")
        return self.preparation.undo(x, originals)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.settings.architecture.shape

    def _refuse_if_restoring(self) -> None:
        if self.settings.data.like == NOISY_PATCHES:
            raise UsageError("This run was made by restore, and takes no pictures but through it. Train one with svi.")

    def _preparer(self, intensity_range: Range | None, out_of_range: OutOfRange | None) -> Preparer:
        self._refuse_if_restoring()
        return Preparer(self.preparation, self._shape, self.settings.data.source, intensity_range, out_of_range)


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    *,
    into: EAVAE | None = None,
    scale_prior: PriorLike | None = None,
    latent_prior: PriorLike | None = None,
) -> Run:
    """Open a run folder. It needs none of its data, and runs no code.

    If the model had parts of your own, build it again and pass it as `into`: the weights then fill it. If only its
    priors were your own, it is enough to pass those.
    """
    if into is not None and not (isinstance(into, EAVAE) and scale_prior is None and latent_prior is None):
        raise UsageError("into takes a model from build, with any priors already in it.")
    folder = RunFolder(path).in_use()
    manifest = folder.read_manifest()
    if manifest.checks is not None:
        source, weights = WEIGHTS, folder.read_tensors(WEIGHTS)
        metrics, detector = folder.read_metrics(manifest.checks), folder.read_tensors(DETECTOR)
    elif folder.has(CHECKPOINT) and (state := folder.read_checkpoint()).history:
        warn(f"{path} stopped at step {state.step} of {manifest.plan.steps}. Finish it with `svi --resume --out`.")
        source, weights, metrics, detector = CHECKPOINT, state.best, pd.DataFrame(state.history), {}
    else:
        raise EavaeError(f"{path} stopped before its first checkpoint. Go on with `svi --resume --out {path}`.")
    if into is not None:
        check_same_model(manifest, into, has_witness=len(without_witness(weights)) < len(weights))
    vae = recreate(manifest, scale_prior, latent_prior) if into is None else into
    vae.to(pick_device(device))
    try:
        restore(vae, weights)
    except AnotherModel as error:
        if into is None and not manifest.own_code():
            raise folder.damaged(source, "its weights do not fit the model in run.json") from None
        raise UsageError(f"The run in {path} was trained in another model: {error}.") from None
    vae.is_trained, vae.training_size, vae.preparation = True, manifest.data.sizes[0], folder.read_preparation(manifest)
    ledger = folder.read_ledger(manifest)
    vae.trained_on = ledger or manifest.data.source
    return Run(vae.eval(), manifest, vae.preparation, metrics, Path(path), detector, _ledger=ledger)
