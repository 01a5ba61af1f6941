"""Going on: with a run that was stopped, or from a model that was trained before.

A stopped run is resumed only with the same settings and the same pictures. A trained model passes on its training
settings and its whitening, and nothing that it has seen is held out.
"""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyro.infer import ELBO
from torch import Tensor

from pyro_eavae.data.dataset import Data, Source, without_leaks
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.splits import SPLITS, ResumeState
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import MANIFEST
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.runs import migrate
from pyro_eavae.runs.folder import Provenance, RunFolder
from pyro_eavae.runs.manifest import DataRecord, Manifest, Parent, describe_loss, own_code_digest, short_digest
from pyro_eavae.runs.run import reload_data
from pyro_eavae.training.loop import Checkpoint, first_checkpoint
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.planning import check_data, make_plan

log = logging.getLogger(__name__)

PLAN_OPTIONS = {*Plan.model_fields, "epochs"}
MOST_BYTES_KEPT_UNASKED = 2**27
WHITENING_TOLERANCE = 1e-3


def plan_run(
    vae: EAVAE,
    data: Data,
    choices: dict[str, Any],
    resumed: RunFolder | None = None,
    loss: ELBO | None = None,
    keep_data: bool | None = None,
    variant: str | None = None,
    has_detector: bool = True,
) -> tuple[Provenance, Data]:
    """The run that a call asks for, and its data as the model must have it. `choices` are those of the plan.

    `resumed` is the folder of a run to go on with. If that run has weights, the call is refused unless it agrees.
    """
    before: Provenance | None = vae.provenance
    target = resumed.in_training() if resumed else None
    saved = target.read_provenance() if target and target.has(MANIFEST) and target.has_weights else None
    parent, defaults = _parent(vae), _inherited_plan(before.settings) if before and before.settings.is_finished else {}
    data = _as_before(vae, data)
    if resumed and saved:
        migrate.adapt_model(saved.settings, vae)
        data = _as_recorded(saved, data)
        if before and before.path == resumed.path.resolve():  # the model comes from this very run
            parent, defaults = saved.settings.parent, dict(saved.settings.plan)
        elif migrate.is_older(saved.settings):  # it recorded no parent, and the presets have changed since
            parent, defaults = None, dict(saved.settings.plan)
    if "epochs" in choices:
        defaults.pop("steps", None)

    check_data(vae, data)
    manifest = Manifest.checked(
        architecture=vae.architecture,
        variant=variant,
        has_detector=has_detector,
        own_parts=vae.own_parts,
        code_digest=own_code_digest(vae),
        parent=parent,
        data=DataRecord.of(data, _is_worth_keeping(data) if keep_data is None else keep_data),
        plan=make_plan(vae, data, **defaults | choices),
        loss=describe_loss(loss),
    )
    if resumed and saved:
        # Training moves a part's buffers, so the fingerprint among the weights checks a user's code in their place.
        saved.settings.require_same(manifest, resumed.path, ignored=("own code",))
        if saved.has_other_pictures(data.split_record):
            raise UsageError(f"The run in {resumed.path} was trained on other images than these. Give another --out.")
        record = manifest.data.model_copy(update={"is_kept": saved.settings.data.is_kept})
        kept = {"code_digest": saved.settings.code_digest, "variant": variant or saved.settings.variant, "data": record}
        manifest = manifest.model_copy(update=kept)
    return Provenance(manifest, data.preparation, data.split_record), data


def begin(folder: RunFolder | None, run: Provenance, vae: EAVAE, data: Data, resume: bool) -> Checkpoint | None:
    """The state to train from, or None if the folder's run is finished. The caller has claimed the folder."""
    if folder and resume:
        target = folder.in_training()
        if target.path != folder.path:
            log.info("Going on with the run that is to replace this one. To give it up, delete %s.", target.path)
        if target.has_weights:
            return None if target.is_finished() else target.read_checkpoint()
    state = first_checkpoint(vae, data, run.settings.plan)
    if folder:
        target = folder.successor if folder.is_begun and not resume else folder.in_training()
        target.start(run, data, state)
    return state


def inherited_state(run: Provenance, root: str | Path | None = None) -> ResumeState:
    """What data must respect to train this run's model further. A run with no split record reads its files for one."""
    split_record, source = run.split_record, run.settings.data.source
    if split_record is None and source is not None and Path(source.name.removeprefix("shuffled-")).is_absolute():
        try:
            split_record = reload_data(run, root).split_record
        except EavaeError as error:
            warn(f"Pictures that the model was trained on may now be held out, as they cannot be read: {error}")
    return ResumeState(run.preparation, split_record)


def _parent(vae: EAVAE) -> Parent | None:
    if vae.is_as_built:
        return None
    path = vae.provenance and vae.provenance.path
    return Parent(digest=short_digest(vae), path=path and str(path))


def _inherited_plan(parent: Manifest) -> dict[str, Any]:
    """The parent's plan. Its KL weights stay where they ended, and its filters are not started again."""
    beta_z, beta_s = parent.plan.final_betas
    return dict(parent.plan) | {"beta_z": beta_z, "beta_s": beta_s, "warm_start": False}


def _is_worth_keeping(data: Data) -> bool:
    splits = [getattr(data, split) for split in SPLITS]
    is_in_memory = data.source is None and all(isinstance(split, Tensor) for split in splits)
    return is_in_memory and sum(split.nbytes for split in splits) <= MOST_BYTES_KEPT_UNASKED


def _as_before(vae: EAVAE, data: Data) -> Data:
    """The data as a trained model must have it, with a split record that also lists all that the model has seen."""
    if vae.provenance is None or data.shape != vae.architecture.shape:
        return without_leaks(data)
    state = inherited_state(vae.provenance)
    data = without_leaks(_prepared_as_before(data, vae.provenance.preparation, state), state.known())
    if data.source is None or data.split_record is None or state.split_record is None:
        return data
    split_record = replace(data.split_record, earlier=state.known())
    if not state.split_record.has_same_pictures(split_record) and any(split_record.leaks()):
        warn("The model was trained on some of the data's held-out pictures. The data is split again without them.")
        return _load_again(data, data.source, state)
    return replace(data, split_record=split_record)


def _as_recorded(saved: Provenance, data: Data) -> Data:
    """The data as a stopped run has it. Files may have been renamed or added, and the rules that read them changed."""
    if data.source is None or (source := saved.settings.data.source) is None:
        return data
    if saved.has_other_pictures(data.split_record) or source.range_from_bits != data.source.range_from_bits:
        again = data.source.model_copy(update={"range_from_bits": source.range_from_bits})
        return _load_again(data, again, saved.reloading._replace(shape=data.shape))
    return data


def _prepared_as_before(data: Data, before: Preparation, state: ResumeState) -> Data:
    """A trained model's filters mean something only under the whitening that they were learned with."""
    now = data.preparation
    if before.kind != "patches":
        return replace(data, preparation=before) if before.kind == "own" and now.is_guessed else data
    if now.whitening is None:
        if before.whitening is not None and now.kind == "images":
            raise UsageError("The model was trained on whitened patches, and these are raw images. See Run.prepare.")
        return replace(data, preparation=before)  # tensors that are model inputs already
    error = math.inf if before.whitening is None else (before.whitening - now.whitening).norm() / now.whitening.norm()
    if (before.log, before.gain) == (now.log, now.gain) and error <= WHITENING_TOLERANCE:
        return data
    if data.source is None:
        raise UsageError("The data was whitened otherwise than the model's. Prepare it with the model's run.")
    warn("The data has a whitening of its own. It is prepared again with the one that the model was trained with.")
    return _load_again(data, data.source, state)


def _load_again(data: Data, source: Source, state: ResumeState) -> Data:
    from pyro_eavae.data.sources import load_source  # late: a run on tensors needs no file format

    again = load_source(source, state)
    if data.covariates and not again.covariates:
        raise UsageError("The data must be loaded again for this run, and would lose its covariates. Use its own data.")
    return again
