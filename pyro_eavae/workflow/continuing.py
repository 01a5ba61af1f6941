"""Data for a model that has a past: it keeps its whitening, and nothing that it has seen is held out."""

from dataclasses import replace
from pathlib import Path

from pyro_eavae.data.dataset import Data, Source, ledger_of
from pyro_eavae.data.labelled import NATIVE_SIZES
from pyro_eavae.data.ledger import USUAL_COPIES, Ledger, Past
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.sources import is_a_path, load_source, reload_source
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.outputs import CHECKPOINT, WEIGHTS
from pyro_eavae.runs.folder import RunFolder


def as_before(vae: EAVAE, data: Data) -> tuple[Data, Ledger | None]:
    """The data as this model must have it, and a ledger that also holds all that the model was trained on before."""
    if vae.preparation is None or vae.is_as_built or data.shape != vae.architecture.shape:
        return data, ledger_of(data)
    past = past_of(vae)
    data, ledger = _prepared_as_before(data, vae.preparation, past), None
    if (own := ledger_of(data)) is not None:
        ledger = replace(own, earlier=past.known())
        is_other = past.ledger is not None and not past.ledger.has_same_pictures(own)
        if data.source and is_other and any(ledger.leaks()):
            warn("The model was trained on some of the data's held-out pictures. The data is split again without them.")
            data = load_source(data.source, past)
            ledger = data.ledger
    return data, ledger


def past_of(vae: EAVAE, root: str | Path | None = None) -> Past:
    """A run of format 1 has no ledger, so its data is read again for one."""
    if isinstance(source := vae.trained_on, Source):
        vae.trained_on = None
        if is_a_path(source):
            try:
                again = Past(vae.preparation, shape=vae.architecture.shape, is_reload=True)
                vae.trained_on = reload_source(source, root, again).ledger
            except EavaeError as error:
                warn(f"Pictures that the model was trained on may now be held out, as they cannot be read: {error}")
    return Past(vae.preparation, vae.trained_on)  # type: ignore[arg-type]


def as_recorded(folder: RunFolder, data: Data, ledger: Ledger | None) -> tuple[Data, Ledger | None]:
    """The data as the run in this folder has it, whose files may have been renamed or added to since."""
    saved = folder.read_manifest()
    recorded = recorded_past(folder)
    if data.source and (source := saved.data.source):
        has_other_rules = source.rules != data.source.rules and (is_a_path(source) or source.size in NATIVE_SIZES)
        if has_other_rules or (recorded.ledger and ledger and not recorded.ledger.has_same_pictures(ledger)):
            again = data.source.model_copy(update={"rules": source.rules})
            data = load_source(again, recorded._replace(shape=data.shape))
            ledger = data.ledger
    return data, ledger


def recorded_past(folder: RunFolder) -> Past:
    """What loads the folder's own data again. A run that has no weights yet is bound to nothing."""
    if not (folder.has(CHECKPOINT) or folder.has(WEIGHTS)):
        return Past()
    saved = folder.read_manifest()
    return Past(folder.read_preparation(saved), folder.read_ledger(saved), saved.architecture.shape, is_reload=True)


def warn_of_leaks(data: Data, ledger: Ledger | None) -> None:
    """Our loaders leave such images out. A user's tensors are theirs to split."""
    if data.source is None and ledger and (leaks := sum(ledger.leaks())) > USUAL_COPIES * len(data.test):
        warn(
            f"{leaks:,} held-out images are also ones that the model is trained or validated on. Held-out figures will "
            "be too good, and `score` will flag too much."
        )


def _prepared_as_before(data: Data, before: Preparation, past: Past) -> Data:
    """A trained model's filters mean something only under the whitening that they were learned with."""
    if before.kind != "patches":
        keeps_levels = before.kind == "own" and data.preparation.is_guessed
        return replace(data, preparation=before) if keeps_levels else data
    if data.preparation.whitening is None:
        if before.whitening is not None and data.preparation.kind == "images":
            raise UsageError("The model was trained on whitened patches, and these are raw images. See Run.prepare.")
        return replace(data, preparation=before)  # tensors that are model inputs already
    if _is_same_whitening(before, data.preparation):
        return data
    if data.source is None:
        raise UsageError("The data was whitened otherwise than the model's. Prepare it with the model's run.")
    warn("The data has a whitening of its own. It is prepared again with the one that the model was trained with.")
    return load_source(data.source, past)


def _is_same_whitening(first: Preparation, second: Preparation) -> bool:
    if first.whitening is None or second.whitening is None or (first.log, first.gain) != (second.log, second.gain):
        return False
    return bool((first.whitening - second.whitening).norm() <= 1e-3 * first.whitening.norm())
