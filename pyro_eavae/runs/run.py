"""A trained model with all that belongs to it, and `load`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_eavae.data.dataset import Data, Inputs
from pyro_eavae.data.preparation import OutOfRange, Preparation, Range
from pyro_eavae.devices import pick_device, seeded, torch_defaults
from pyro_eavae.distributions.helpers import deep_copy
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import DETECTOR, MANIFEST, digest
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.fingerprint import AnotherModel, restore, snapshot, without_fingerprint
from pyro_eavae.models.priors import LATENT_PRIORS, SCALE_PRIORS, PriorSpec, split_name
from pyro_eavae.runs import migrate
from pyro_eavae.runs.folder import RunFolder, Tensors
from pyro_eavae.runs.manifest import Manifest, Provenance, differences
from pyro_eavae.runs.run_data import kept_tensors, reload_data, same_data


class Run:
    """A trained model, with its settings and the record of its training. `fit`, `load` and `sweep` return these.

    A run keeps its own copy of the model, so training `vae` further with `fit` gives another run and leaves this one.
    In a notebook, it shows what it is, how it trained and what its checks found.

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

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False)
    >>> run.name, run.settings.plan.steps, len(run.metrics)
    ('gamma-laplace', 20, 1)
    """

    def __init__(
        self,
        vae: EAVAE,
        run: Provenance,
        metrics: pd.DataFrame,
        path: Path | None,
        detector: Tensors,
        data: Data | None,
    ) -> None:
        vae.provenance = self._provenance = run
        if run.settings.guide_check is not None:
            vae.queries.mark_guide(run.settings.guide_check.passed)
        self._fingerprint = vae.queries.fingerprint()
        self._trained, self._vae = deep_copy(vae), vae
        self.metrics, self.path, self.detector, self._data = metrics, path, detector, data

    @property
    def vae(self) -> EAVAE:
        """The model to work with."""
        if self._vae.provenance is not self._provenance:  # `fit` or `load` has made it another run's
            self._vae = deep_copy(self._trained)
        return self._vae

    def require_unchanged(self) -> None:
        """Refuse to use what was measured on the trained model, such as its detector, on a `vae` that has changed."""
        if self.vae.queries.fingerprint() != self._fingerprint:
            raise EavaeError(
                "run.vae has changed since it was trained, so what was measured on it no longer holds. Load the run "
                "again, or measure the changed model with a short ea.fit(run.vae, data, steps=1, learning_rate=1e-9)."
            )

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

    @torch_defaults()
    def save(self, path: str | Path, *, keep_data: bool = False, overwrite: bool = False) -> Path:
        """Write the run into a folder that `load` opens, as `fit` does with `out`. The run's `path` is then that.

        Parameters
        ----------
        path : str or Path
            A new or empty folder.
        keep_data : bool, default False
            Also save the observations, labels and covariates. The run's own folder keeps any that it has.
        overwrite : bool, default False
            Replace a run that is there.

        Returns
        -------
        Path
            The folder.

        Raises
        ------
        EavaeError
            If the folder holds something else, the run is unfinished, or `vae` has been changed since training.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False)
        >>> ea.load(run.save("kept")).name
        'gamma-laplace'
        """
        self.require_unchanged()
        if not self.settings.is_finished:
            raise UsageError(f"The run is unfinished. Finish it first, with `svi --resume --out {self.path}`.")
        run = self._provenance._replace(path=Path(path).resolve()).with_settings(has_detector=bool(self.detector))
        if run.path != self._provenance.path:
            run = run.with_settings(twin=None).with_data_record(is_kept=False, keeps_covariates=False)
        run = run.with_data_record(is_kept=keep_data or run.settings.data.is_kept)
        if keep_data and (data := self.load_data()).source is None:  # its arrays are the user's, and may have changed
            same_data(self._provenance, replace(data, split_record=None))
        kept = kept_tensors(run, self.load_data()) if run.settings.data.has_file else {}
        weights = snapshot(self._trained, with_fingerprint=self._trained.parts.has_user_code)
        with RunFolder(path).claimed(resume=False, overwrite=overwrite) as (folder, _):
            folder.start(run, kept)
            folder.finish(run, weights, self.detector, self.metrics)
        self._provenance = self._trained.provenance = self._vae.provenance = run
        self.path = Path(path)
        return self.path

    def __repr__(self) -> str:
        return f"Run({self.name!r}, path={self.path and str(self.path)!r})"

    def _repr_html_(self) -> str:
        settings, best = self.settings, self.metrics.loc[self.metrics["val_loss"].idxmin()]
        model, check, last = settings.architecture, settings.guide_check, self.metrics.iloc[-1]
        source, sizes = settings.data.source, "{:,} train, {:,} validate and {:,} test".format(*settings.data.sizes)
        rows = {
            "model": f"{self.name}: {model.latents} latents, {model.network} network, {model.likelihood} likelihood",
            "your parts": ", ".join(settings.own_parts.values()),
            "data": f"{Path(source.name).name if source else 'from memory'}, of shape {model.shape}: {sizes}",
            "training": f"{last['step']:,.0f} of {settings.plan.steps:,} steps, in {last['seconds']:,.0f} s"
            + ("" if settings.is_finished else "; unfinished"),
            "best validation loss": f"{best['val_loss']:.2f}, at step {best['step']:,.0f}",
            "guide check": check and ("passed" if check.passed else "not passed, so the posterior is refined"),
            "coverage of the guide's 90% intervals": check
            and ", ".join(f"{share:.2f} for {site}" for site, share in check.coverage.items()),
            "outlier detector": "fitted" if self.detector else "none",
            "folder": self.path or "none: keep the run with run.save(path)",
        }
        return pd.Series({name: text for name, text in rows.items() if text}).to_frame().to_html(header=False)

    @torch_defaults()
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
            If the data cannot be found or has changed, or if it came from memory and `load` was not given it.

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

    @torch_defaults()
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

    @torch_defaults()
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
        """What `prepare` works with. Its `stream` prepares any number of pictures, one at a time."""
        from pyro_eavae.data.inputs import Preparer  # late: a run on tensors needs no file format

        model, check = self.settings.architecture, migrate.picture_check(self.settings)
        reading = self.settings.data.source, intensity_range, out_of_range
        return Preparer(self.preparation, model.shape, *reading, check, schema=model.data_schema)


@torch_defaults()
def load(
    path: str | Path, device: str | torch.device = "cpu", *, into: EAVAE | None = None, data: Data | None = None
) -> Run:
    """Open a run folder. It needs none of the run's data, and runs no code from the folder.

    Parameters
    ----------
    path : str or Path
        A folder that `fit`, `sweep` or `svi` wrote. An unfinished run opens with its best weights so far.
    device : str or torch.device, default "cpu"
        Where the model is put: "cpu", "cuda", "cuda:N" or "auto".
    into : EAVAE, optional
        For a run with parts of your own: the same model, built again. The saved weights then fill it.
    data : Data, optional
        The run's data, if it came from memory and was not kept. Reports and checks need it. It must be the same.

    Returns
    -------
    Run

    Raises
    ------
    EavaeError
        If the folder is no run, is damaged or needs `into`, or if `into` or `data` is not what was trained.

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
    if not isinstance(data, Data | None):
        raise UsageError(f"data takes a Data, such as load_data returns, and this is {data!r:.60}.")
    folder = RunFolder(path)
    if folder.has(MANIFEST) and not (folder.is_finished() or folder.has_trained()):
        raise EavaeError(f"{path} stopped before its first validation. Go on with `svi --resume --out {path}`.")
    run = folder.read_provenance()
    manifest, state, detector = run.settings, folder.read_checkpoint(), {}
    if manifest.is_finished:
        detector = migrate.detector(folder.read_tensors(DETECTOR), run.preparation.kind == "patches")
    else:
        warn(f"{path} stopped at step {state.step} of {manifest.plan.steps}. Finish it with `svi --resume --out`.")
    data = data and same_data(run, data)

    if into is not None:
        _require_same_model(migrate.adapt_model(manifest, into), into, state.best)
    vae = (saved_model(manifest) if into is None else into).to(pick_device(device))
    load_weights(vae, state.best, path)
    vae.parts.mark_trained()
    vae.training_size = manifest.data.sizes[0]
    return Run(vae.eval(), run, pd.DataFrame(state.history), Path(path), detector, data)


def load_weights(vae: EAVAE, weights: Tensors, path: str | Path | None) -> None:
    """Put the weights of the run in `path` into a model, if it is the one in which they were trained."""
    try:
        restore(vae, weights)
    except AnotherModel as error:
        raise UsageError(f"The run in {path} was trained in another model, or with other settings: {error}.") from None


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
    # Without a fingerprint, the names of the classes are all there is to go by.
    parts = sorted if len(without_fingerprint(weights)) < len(weights) else dict
    saved = {**dict(manifest.architecture), "own code": parts(manifest.own_parts)}
    passed = {**dict(vae.architecture), "own code": parts(vae.parts.user_classes)}
    if listed := differences(saved, passed):
        raise UsageError(f"The run was trained in another model: its {listed}.")
