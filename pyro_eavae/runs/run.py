"""A trained model with all that belongs to it, and `load`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakSet

import pandas as pd
import torch
from torch import Tensor

from pyro_eavae.data.dataset import Data, Inputs
from pyro_eavae.data.preparation import OutOfRange, Preparation, Range
from pyro_eavae.devices import pick_device, seeded
from pyro_eavae.distributions.helpers import deep_copy
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import CHECKPOINT, DETECTOR, METRICS, WEIGHTS, digest
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.fingerprint import AnotherModel, restore, without_fingerprint
from pyro_eavae.models.priors import LATENT_PRIORS, SCALE_PRIORS, PriorSpec, split_name
from pyro_eavae.runs import migrate
from pyro_eavae.runs.folder import Provenance, RunFolder, Tensors
from pyro_eavae.runs.manifest import Manifest, differences

_live_runs: WeakSet["Run"] = WeakSet()


@dataclass(eq=False)
class Run:
    """A trained model, with its settings and the record of its training. `fit`, `load` and `sweep` return these.

    A run stays as it is: training its model further gives another run.

    Attributes
    ----------
    vae : EAVAE
        The model, with the weights that had the best validation loss.
    metrics : pandas.DataFrame
        One row for each validation: the step, the losses and their terms.
    path : Path or None
        The run folder, or None if nothing was saved.
    detector : dict of Tensor
        What `score` needs. It is empty if the run has no outlier detector.
    _provenance, _data
        Internal. Use `settings`, `preparation` and `load_data`.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False)
    >>> run.name, run.settings.plan.steps, len(run.metrics)
    ('gamma-laplace', 20, 1)
    """

    vae: EAVAE = field(repr=False)
    _provenance: Provenance = field(repr=False)
    metrics: pd.DataFrame = field(repr=False)
    path: Path | None = None
    detector: Tensors = field(default_factory=dict, repr=False)
    _data: Data | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.vae.provenance = self._provenance
        if self.settings.guide_check is not None:
            self.vae.mark_guide(self.settings.guide_check.passed)
        _live_runs.add(self)

    @property
    def settings(self) -> Manifest:
        """All that `run.json` holds, such as the `architecture`, the `data`, the training `plan` and the `parent`."""
        return self._provenance.settings

    @property
    def preparation(self) -> Preparation:
        """How a raw picture becomes an input of the model."""
        return self._provenance.preparation

    @property
    def name(self) -> str:
        """The name of the run's variant, if it was given one. Else the model's, with any swapped prior spelled out."""
        settings = self.settings.architecture
        scale, latent = split_name(settings.model)
        return self.settings.variant or "-".join(
            name if usual is None or (spec and spec == PriorSpec.of(usual)) else str(spec)
            for name, usual, spec in [
                (scale, SCALE_PRIORS[scale], settings.scale_prior),
                (latent, LATENT_PRIORS[latent], settings.latent_prior),
            ]
        )

    def load_data(self, root: str | Path | None = None) -> Data:
        """The run's data, prepared and split exactly as in training.

        Parameters
        ----------
        root : str or Path, optional
            Where the data now lies, or the folder that holds it. The default is `EAVAE_DATA`, and then where it was.

        Returns
        -------
        Data
            With its covariates, if it had any.

        Raises
        ------
        EavaeError
            If the data cannot be found, or was passed as tensors that were not kept with the run.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> _ = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False, out="run")
        >>> ea.load("run").load_data().test.equal(data.test)
        True
        """
        if self._data is None or (root is not None and self.settings.data.source):
            self._data = reload_data(self._provenance, root)
        return self._data

    def prepare(
        self, pictures: Inputs, intensity_range: Range | None = None, out_of_range: OutOfRange | None = None
    ) -> Tensor:
        """Raw pictures as inputs of the model.

        Parameters
        ----------
        pictures : path, array, Pillow image, or a list of them
            A path may be a file or a folder.
        intensity_range : (float, float), optional
            Black and white, in the pictures' own units. The default is the run's.
        out_of_range : {"refuse", "clip", "keep"}, optional
            What becomes of values past black or white. The default is the run's.

        Returns
        -------
        Tensor
            (N, C, H, W). For a patch model these are the whitened patches of each picture in turn, row by row.

        Raises
        ------
        EavaeError
            If a picture cannot be read, or does not suit the model.

        Examples
        --------
        >>> import numpy as np
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False)
        >>> run.prepare(np.zeros((12, 12), "uint8")).shape
        torch.Size([4, 1, 6, 6])
        """
        return self.preparer(intensity_range, out_of_range).joined(pictures)

    def to_pixels(
        self,
        x: Tensor,
        pictures: Inputs | None = None,
        intensity_range: Range | None = None,
        out_of_range: OutOfRange | None = None,
    ) -> Tensor:
        """Inputs or outputs of the model as pixels, with black at 0 and white at 1. It undoes `prepare`.

        Parameters
        ----------
        x : Tensor
            (..., C, H, W).
        pictures : path, array, Pillow image, or a list of them, optional
            Those that were prepared. Whitening drops each patch's mean, which they give back. By default it is grey.
        intensity_range : (float, float), optional
            As for `prepare`.
        out_of_range : {"refuse", "clip", "keep"}, optional
            As for `prepare`.

        Returns
        -------
        Tensor
            Of the shape of `x`.

        Raises
        ------
        EavaeError
            If `x` has another shape than the model's images, or than the patches of `pictures`.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False)
        >>> run.to_pixels(run.vae.sample(3)).shape
        torch.Size([3, 1, 6, 6])
        """
        x, shape = torch.as_tensor(x).float().cpu(), self.settings.architecture.shape
        if tuple(x.shape[-len(shape) :]) != shape:
            raise UsageError(f"The model's images are {shape}, and these are {tuple(x.shape)}.")
        if pictures is None or self.preparation.kind != "patches":
            return self.preparation.undo(x)
        originals = self.preparer(intensity_range, out_of_range).raw_patches(pictures)
        if x.shape[-4:] != originals.shape:
            raise UsageError(f"The pictures give {len(originals)} patches, and x is {tuple(x.shape)}.")
        return self.preparation.undo(x, originals)

    def preparer(self, intensity_range: Range | None = None, out_of_range: OutOfRange | None = None) -> Any:
        """What `prepare` works with. Its `stream` prepares any number of pictures, one at a time.

        Parameters
        ----------
        intensity_range : (float, float), optional
            As for `prepare`.
        out_of_range : {"refuse", "clip", "keep"}, optional
            As for `prepare`.

        Returns
        -------
        Preparer

        Examples
        --------
        >>> import numpy as np
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False)
        >>> [len(each.x) for each in run.preparer().stream(np.zeros((12, 12), "uint8"))]
        [4]
        """
        from pyro_eavae.data.inputs import Preparer  # late: a run on tensors needs no file format

        shape, source = self.settings.architecture.shape, self.settings.data.source
        return Preparer(self.preparation, shape, source, intensity_range, out_of_range, migrate.is_older(self.settings))


def load(path: str | Path, device: str | torch.device = "cpu", *, into: EAVAE | None = None) -> Run:
    """Open a run folder. It needs none of the run's data, and runs no code from the folder.

    Parameters
    ----------
    path : str or Path
        A folder that `fit`, `sweep` or `svi` wrote. An unfinished run opens with its best weights so far.
    device : str or torch.device, default "cpu"
        Where the model is put: "cpu", "cuda", "cuda:N" or "auto".
    into : EAVAE, optional
        For a run with parts of your own: the same model, built again. The saved weights then fill it.

    Returns
    -------
    Run

    Raises
    ------
    EavaeError
        If the folder is no run, is damaged or needs `into`, or if `into` is another model than was trained.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> _ = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False, out="run")
    >>> ea.load("run").name
    'gamma-laplace'
    """
    if not isinstance(into, EAVAE | None):
        raise UsageError(f"into takes a model from build, and this is {into!r:.60}.")
    folder = RunFolder(path).in_use()
    if folder.in_training().is_begun and not (folder.is_finished() or folder.has(METRICS)):
        raise EavaeError(f"{path} stopped before its first validation. Go on with `svi --resume --out {path}`.")
    run = folder.read_provenance()._replace(path=Path(path).resolve())
    manifest = run.settings
    if manifest.is_finished:
        source, weights = WEIGHTS, migrate.weights(manifest, folder.read_tensors(WEIGHTS))
        metrics = folder.read_metrics(manifest.checks)
        detector = migrate.detector(folder.read_tensors(DETECTOR), run.preparation.kind == "patches")
    else:
        state = folder.read_checkpoint()
        warn(f"{path} stopped at step {state.step} of {manifest.plan.steps}. Finish it with `svi --resume --out`.")
        source, weights, metrics, detector = CHECKPOINT, state.best, pd.DataFrame(state.history), {}

    if into is not None:
        detach_from_runs(into)
        _require_same_model(migrate.adapt_model(manifest, into), into, weights)
    vae = (saved_model(manifest) if into is None else into).to(pick_device(device))
    try:
        restore(vae, weights)
    except AnotherModel as error:
        if into is None:
            raise folder.damaged(source, "its weights do not fit the model in run.json") from None
        raise UsageError(f"The run in {path} was trained in another model: {error}.") from None
    vae.is_trained, vae.training_size = True, manifest.data.sizes[0]
    return Run(vae.eval(), run, metrics, Path(path), detector)


def saved_model(manifest: Manifest) -> EAVAE:
    """The untrained model that saved settings describe."""
    if manifest.own_parts:
        listed = "; ".join(f"its {part} is your own class, {name}" for part, name in manifest.own_parts.items())
        arguments = ", ".join(f"{part}=..." for part in manifest.own_parts)
        raise EavaeError(
            f"The run needs code that it does not store: {listed}. Pass it again, in Python: "
            f"load(path, into=build({manifest.architecture.model!r}, data, {arguments}))."
        )
    with seeded(0):  # the caller's random numbers stay as they were
        return EAVAE(manifest.architecture)


def detach_from_runs(vae: EAVAE) -> None:
    """Call this before a model's weights change. Each run that holds that very model gets a copy in its place."""
    for run in list(_live_runs):
        if run.vae is vae:
            run.vae = deep_copy(vae)


def reload_data(run: Provenance, root: str | Path | None = None) -> Data:
    """A run's data, from its folder if it was kept there, and else from its source."""
    record, data = run.settings.data, None
    if not record.is_kept:
        if record.source is None:
            raise EavaeError("This run was trained on tensors that it did not keep. Train it with keep_data=True.")
        from pyro_eavae.data.sources import reload_source  # late: a run on tensors needs no file format

        data = reload_source(record.source, root, run.reloading)
        sizes = len(data.train), len(data.val), len(data.test)
        if run.split_record is None and sizes != record.sizes:
            warn(
                f"The data has changed since training: its splits were {record.sizes}, now {sizes}. "
                "Some of its test images may have been trained on."
            )
        if data.covariates or not record.covariates or run.path is None:
            return data
    assert run.path is not None
    return RunFolder(run.path).in_use().read_kept_data(run, data)


def load_shared_data(runs: Sequence[Run], root: str | Path | None = None) -> None:
    """Load the runs' data, and only once for those that have the same."""
    loaded: dict[object, Data] = {}
    for run in runs:
        record, splits = run.settings.data, run._provenance.split_record
        is_identified = record.source is not None or record.pictures == sum(record.sizes)
        key = digest([record, run.preparation.whitening, splits and splits.as_tensors()]) if is_identified else run
        if key not in loaded:
            loaded[key] = run.load_data(root)
        run._data = loaded[key]


def _require_same_model(manifest: Manifest, vae: EAVAE, weights: Tensors) -> None:
    """Refuse a model that the settings show to be another. The fingerprint among the weights then checks its code."""
    has_fingerprint = len(without_fingerprint(weights)) < len(weights)

    def described(architecture: Architecture, own_parts: dict[str, str]) -> dict[str, object]:
        # Without a fingerprint, the names of the classes are all there is to go by.
        return {**dict(architecture), "own code": sorted(own_parts) if has_fingerprint else own_parts}

    saved, passed = described(manifest.architecture, manifest.own_parts), described(vae.architecture, vae.own_parts)
    if listed := differences(saved, passed):
        raise UsageError(f"The run was trained in another model: its {listed}.")
