"""`fit`: train a model, calibrate its outlier score, and keep both in a run folder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
from pyro.infer import ELBO
from torch import Tensor

from pyro_eavae.data.dataset import NOISY_PATCHES, Data
from pyro_eavae.data.ledger import Ledger
from pyro_eavae.devices import pick_device
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.models.modes import ONE_PROGRAM_AT_A_TIME
from pyro_eavae.models.own_parts import own_parts
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.outputs import CHECKPOINT, MANIFEST, METRICS, SPLIT_RECORD
from pyro_eavae.report.kinds import remove_run_report
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.manifest import DataRecord, Manifest, describe_loss, learned_priors
from pyro_eavae.runs.recreate import take_first_release_guide
from pyro_eavae.runs.run import Run, load
from pyro_eavae.scoring.detector import fit_detector
from pyro_eavae.settings import explaining_unknown_options
from pyro_eavae.threads import threads_for
from pyro_eavae.training import workers
from pyro_eavae.training.assemble import TRIAL_IMAGES
from pyro_eavae.training.loop import Callback, Checkpoint, first_checkpoint, train
from pyro_eavae.training.plan import Anneal
from pyro_eavae.training.planning import check_data, choose_loss, make_plan
from pyro_eavae.training.step import work_of_a_step
from pyro_eavae.workflow.continuing import as_before, as_recorded, recorded_past, warn_of_leaks

log = logging.getLogger(__name__)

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
    folder = None if out is None else RunFolder(out)
    resumed = folder.in_training() if resume and folder and folder.has(MANIFEST) else None
    data, ledger = as_before(vae, data)
    if resumed:
        data, ledger = as_recorded(resumed, data, ledger)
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
    warn_of_leaks(data, ledger)
    if resumed and (saved := resumed.read_manifest()).format_version == 1:
        take_first_release_guide(vae, saved.architecture)
        plan = plan.model_copy(update={"fading": fading or 0.0})
    vae.to(pick_device(device))
    vae.training_size, vae.preparation = len(data.train), data.preparation
    manifest = Manifest(
        architecture=vae.architecture,
        own_parts=own_parts(vae),
        data=DataRecord.of(data, ledger),
        plan=plan,
        loss=describe_loss(loss),
    )
    loss = choose_loss(vae, data.train[:TRIAL_IMAGES].to(vae.device), plan, loss)
    with ONE_PROGRAM_AT_A_TIME, threads_for(work_of_a_step(vae, plan)), workers.joined(vae.device), ExitStack() as lock:

        def begin() -> Checkpoint | None:
            if folder is None:
                return first_checkpoint(vae, data, plan)
            lock.enter_context(folder.locked())
            check_free(folder, resume, overwrite)
            lock.enter_context(_dropping_a_false_start(folder))
            return _begin_in(folder, vae, data, ledger, manifest, resume)

        def save(state: Checkpoint) -> None:
            if folder:
                folder.in_training().write_checkpoint(state)

        if (state := workers.by_leader(begin)) is None:
            assert folder
            return replace(load(folder.path, vae.device, into=vae), _data=data)
        vae.trained_on = ledger
        state = train(vae, data, plan, state, save, loss, callback)
        manifest = manifest.model_copy(update={"checks": len(state.history), "learned_priors": learned_priors(vae)})
        can_score = data.like != NOISY_PATCHES
        detector = workers.by_leader(lambda: vars(fit_detector(vae, data))) if can_score else {}
        if folder:
            workers.by_leader(partial(_finish, folder, manifest, state, detector))
    return Run(
        vae,
        manifest,
        data.preparation,
        pd.DataFrame(state.history),
        folder.path if folder else None,
        detector,
        data,
        ledger,
    )


def check_free(folder: RunFolder, resume: bool, overwrite: bool) -> None:
    """Refuse a folder that this call may not train in."""
    folder.require_no_foreign_files()
    if overwrite or (resume and folder.has(MANIFEST)):
        return
    if folder.has(MANIFEST):
        raise EavaeError(f"{folder.path} already holds a run. Use --resume, --overwrite, or another --out.")
    if not folder.is_vacant():
        raise EavaeError(
            f"{folder.path} exists, and is not an empty folder. Give another --out, or --overwrite to put the run "
            "beside its files."
        )


def _begin_in(
    folder: RunFolder, vae: EAVAE, data: Data, ledger: Ledger | None, manifest: Manifest, resume: bool
) -> Checkpoint | None:
    """The state to train from, or None if the folder's run is finished."""
    _settle(folder)
    target = folder.in_training()
    if resume and target.has(MANIFEST):
        if target is not folder:
            log.info("Going on with the run that is to replace this one. To give it up, delete %s.", target.path)
        saved = target.read_manifest()
        saved.require_same(manifest, folder.path)
        if (recorded := recorded_past(target).ledger) and ledger and not recorded.has_same_pictures(ledger):
            raise UsageError(f"The run in {folder.path} was trained on other images than these. Give another --out.")
        if saved.checks is not None:
            return None
        if target.has(CHECKPOINT):
            if ledger is not None and recorded is None:  # format 1 had none
                target.write_tensors(SPLIT_RECORD, ledger.as_tensors())
            return target.read_checkpoint()
    else:
        folder.drop_successor()
        target = folder.successor if folder.has(MANIFEST) else folder
    target.start(manifest, data.preparation, ledger)
    state = first_checkpoint(vae, data, manifest.plan)
    target.write_checkpoint(state)
    return state


def _finish(folder: RunFolder, manifest: Manifest, state: Checkpoint, detector: dict[str, Tensor]) -> None:
    folder.in_training().finish(manifest, state, detector)
    _settle(folder)


def _settle(folder: RunFolder) -> None:
    """Let a finished successor take the old run's place."""
    if folder.successor.is_finished():
        remove_run_report(folder.path)
        folder.take_successor()


@contextmanager
def _dropping_a_false_start(folder: RunFolder) -> Iterator[None]:
    """A successor that fails before its first check has nothing to resume."""
    try:
        yield
    except EavaeError:
        if not folder.successor.has(METRICS):
            folder.drop_successor()
        raise
