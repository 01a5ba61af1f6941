"""`fit`: train a model, calibrate its outlier score, and keep both in a run folder."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import pick_device
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.runs.folder import CHECKPOINT, MANIFEST, RunFolder
from pyro_eavae.runs.manifest import DataRecord, Manifest
from pyro_eavae.runs.run import Run, load
from pyro_eavae.scoring.detector import fit_detector
from pyro_eavae.training import workers
from pyro_eavae.training.assemble import check_data, make_plan
from pyro_eavae.training.loop import Checkpoint, first_checkpoint, train


def fit(
    vae: EAVAE,
    data: Data,
    *,
    out: str | Path | None = None,
    device: str | torch.device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    **plan: Any,
) -> Run:
    """Train `vae` in place by SVI, and return the run. With `out`, it is checkpointed and saved there.

    These override the model's preset: `steps` or `epochs`, `batch_size`, `learning_rate`, `rate_schedule`,
    `weight_decay`, `clip_norm`, `beta_z` and `beta_s` (a number or an `Anneal`), `warm_start`, `check_every`,
    `check_images`, `patience`, `seed` and `tuned`.

    `resume` goes on with the run in `out`, whose settings must be the same. A model that was fitted or loaded before
    goes on from its weights.
    """
    if resume and (overwrite or out is None):
        raise UsageError("resume needs the run's folder as out, and cannot go with overwrite.")
    check_data(vae, data)
    manifest = Manifest(architecture=vae.architecture, data=DataRecord.of(data), plan=make_plan(vae, data, **plan))
    vae.to(pick_device(device))
    folder = None if out is None else RunFolder(out)
    with workers.joined(vae.device), ExitStack() as lock:

        def begin() -> Checkpoint | None:
            if folder is None:
                return first_checkpoint(vae, data, manifest.plan)
            lock.enter_context(folder.locked())
            return _begin_in(folder, vae, data, manifest, resume, overwrite)

        if (state := workers.by_leader(begin)) is None:
            assert folder
            finished = load(folder.path, scale_prior=vae.scale_prior, latent_prior=vae.latent_prior)
            vae.load_state_dict(finished.vae.state_dict())
            vae.is_trained = True
            return replace(finished, vae=vae, _data=data)
        state = train(vae, data, manifest.plan, state, folder.write_checkpoint if folder else lambda _: None)
        manifest = manifest.model_copy(update={"checks": len(state.history)})
        detector = workers.by_leader(lambda: vars(fit_detector(vae, data)))
        if folder:
            workers.by_leader(partial(folder.finish, manifest, state, detector))
    return Run(
        vae, manifest, data.preparation, pd.DataFrame(state.history), folder.path if folder else None, detector, data
    )


def refuse_to_overwrite(folder: RunFolder) -> None:
    if folder.has(MANIFEST):
        raise EavaeError(f"{folder.path} already holds a run. Use --resume, --overwrite, or another --out.")
    if not folder.is_vacant():
        raise EavaeError(f"{folder.path} exists, and is not an empty folder. Use --overwrite, or another --out.")


def _begin_in(
    folder: RunFolder, vae: EAVAE, data: Data, manifest: Manifest, resume: bool, overwrite: bool
) -> Checkpoint | None:
    """The state to train from, or None if the folder's run is finished."""
    if resume and folder.has(MANIFEST):
        saved = folder.read_manifest()
        saved.require_same(manifest, folder.path)
        if saved.checks is not None:
            return None
        if folder.has(CHECKPOINT):
            return folder.read_checkpoint()
    elif not overwrite:
        refuse_to_overwrite(folder)
    folder.start(manifest, data.preparation)
    state = first_checkpoint(vae, data, manifest.plan)
    folder.write_checkpoint(state)
    return state
