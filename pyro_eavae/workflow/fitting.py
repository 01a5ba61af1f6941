"""`fit`: train a model, calibrate its outlier score, and keep both in a run folder."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
from pyro.infer import ELBO

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.sources import load_source
from pyro_eavae.devices import pick_device
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.models.modes import ONE_PROGRAM_AT_A_TIME
from pyro_eavae.models.own_parts import own_parts
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.runs.folder import CHECKPOINT, MANIFEST, RunFolder
from pyro_eavae.runs.manifest import DataRecord, Manifest, describe_loss, learned_priors
from pyro_eavae.runs.recreate import take_first_release_guide
from pyro_eavae.runs.run import Run, load
from pyro_eavae.scoring.detector import fit_detector
from pyro_eavae.settings import explaining_unknown_options
from pyro_eavae.training import workers
from pyro_eavae.training.assemble import TRIAL_IMAGES
from pyro_eavae.training.loop import Callback, Checkpoint, first_checkpoint, train
from pyro_eavae.training.plan import Anneal
from pyro_eavae.training.planning import check_data, choose_loss, make_plan

Schedule = float | str | Anneal


@explaining_unknown_options
def fit(
    vae: EAVAE,
    data: Data,
    *,
    out: str | Path | None = None,
    device: str | torch.device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    loss: ELBO | None = None,
    callback: Callback | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    rate_schedule: Literal["constant", "one-cycle"] | None = None,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    beta_z: Schedule | None = None,
    beta_s: Schedule | None = None,
    fading: float | None = None,
    warm_start: bool | None = None,
    check_every: int | None = None,
    check_images: int | None = None,
    patience: int | None = None,
    seed: int | None = None,
    tuned: bool | None = None,
) -> Run:
    """Train `vae` in place by SVI, and return the run. With `out`, it is checkpointed and saved there.

    The model's preset chooses whatever is left as None.

    - `loss` is another Pyro ELBO than `TraceMeanField_ELBO`, such as `Trace_ELBO(num_particles=4)`.
    - `callback` gets each check's row of metrics, as a dict. If it returns True, the run finishes there.
    - `fading` is the share of each batch that the encoder also sees faded. 0 turns that off.
    - `resume` goes on with the run in `out`, whose settings must be the same.

    A model that was trained or loaded before goes on from its weights, and keeps its whitening.
    """
    if resume and (overwrite or out is None):
        raise UsageError("resume needs the run's folder as out, and cannot go with overwrite.")
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function of one dict, and this is {callback!r:.60}.")
    data = _prepared_as_before(vae, data)
    check_data(vae, data)
    plan = make_plan(
        vae,
        data,
        steps=steps,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        rate_schedule=rate_schedule,
        weight_decay=weight_decay,
        clip_norm=clip_norm,
        beta_z=beta_z,
        beta_s=beta_s,
        fading=fading,
        warm_start=warm_start,
        check_every=check_every,
        check_images=check_images,
        patience=patience,
        seed=seed,
        tuned=tuned,
    )
    folder = None if out is None else RunFolder(out)
    if resume and folder and folder.has(MANIFEST) and (saved := folder.read_manifest()).format_version == 1:
        take_first_release_guide(vae, saved.architecture)
        plan = plan.model_copy(update={"fading": fading or 0.0})
    vae.to(pick_device(device))
    vae.training_size, vae.preparation = len(data.train), data.preparation
    manifest = Manifest(
        architecture=vae.architecture,
        own_parts=own_parts(vae),
        data=DataRecord.of(data),
        plan=plan,
        loss=describe_loss(loss),
    )
    loss = choose_loss(vae, data.train[:TRIAL_IMAGES].to(vae.device), plan, loss)
    with ONE_PROGRAM_AT_A_TIME, workers.joined(vae.device), ExitStack() as lock:

        def begin() -> Checkpoint | None:
            if folder is None:
                return first_checkpoint(vae, data, plan)
            lock.enter_context(folder.locked())
            return _begin_in(folder, vae, data, manifest, resume, overwrite)

        if (state := workers.by_leader(begin)) is None:
            assert folder
            return replace(load(folder.path, vae.device, into=vae), _data=data)
        state = train(vae, data, plan, state, folder.write_checkpoint if folder else lambda _: None, loss, callback)
        manifest = manifest.model_copy(update={"checks": len(state.history), "learned_priors": learned_priors(vae)})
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


def _prepared_as_before(vae: EAVAE, data: Data) -> Data:
    """A trained model's filters mean something only under the whitening that they were learned with."""
    before = vae.preparation
    if before is None or before.kind != "patches" or vae.is_as_built or data.shape != vae.architecture.shape:
        return data
    if data.preparation.whitening is None:
        if before.whitening is not None and data.preparation.kind == "images":
            raise UsageError("The model was trained on whitened patches, and these are raw images. See Run.prepare.")
        return replace(data, preparation=before)  # tensors that are model inputs already
    if _is_same_whitening(before, data.preparation):
        return data
    if data.source is None:
        raise UsageError("The data was whitened otherwise than the model's. Prepare it with the model's run.")
    warn("The data has a whitening of its own. It is prepared again with the one that the model was trained with.")
    return load_source(data.source, before)


def _is_same_whitening(first: Preparation, second: Preparation) -> bool:
    if first.whitening is None or second.whitening is None or (first.log, first.gain) != (second.log, second.gain):
        return False
    return bool((first.whitening - second.whitening).norm() <= 1e-3 * first.whitening.norm())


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
