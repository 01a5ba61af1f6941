"""`fit`: train a model, check its guide, fit its outlier detector, and keep all that in a run folder."""

from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
from pyro.infer import ELBO

from pyro_eavae.batching import subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import pick_device
from pyro_eavae.errors import UsageError
from pyro_eavae.files import DETECTOR
from pyro_eavae.infer.guide_check import MOST_OBSERVATIONS, check_guide
from pyro_eavae.infer.protocol import ONE_PROGRAM_AT_A_TIME
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.runs.directory import claimed
from pyro_eavae.runs.folder import Provenance, RunFolder, Tensors
from pyro_eavae.runs.manifest import learned_priors
from pyro_eavae.runs.resume import PLAN_OPTIONS, begin, plan_run
from pyro_eavae.runs.run import Run, detach_from_runs, load
from pyro_eavae.threads import at_most
from pyro_eavae.training.distributed import on_rank_zero, process_group
from pyro_eavae.training.loop import Callback, Checkpoint, train
from pyro_eavae.training.plan import Anneal
from pyro_eavae.training.planning import choose_loss
from pyro_eavae.training.step import threads_for

Schedule = float | str | Anneal


def fit(
    vae: EAVAE,
    data: Data,
    *,
    out: str | Path | None = None,
    device: str | torch.device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    detector: bool = True,
    keep_data: bool | None = None,
    variant: str | None = None,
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
    """Train a model in place by stochastic variational inference, and return the run.

    The model's preset chooses each setting from `steps` on that is left as None. A model that was trained or loaded
    before goes on from its weights: it keeps its whitening, and takes those settings from its earlier run.

    Parameters
    ----------
    vae : EAVAE
        The model, from `build` or from a run.
    data : Data
        It trains on `train`. `val` chooses the best weights, and measures whether the guide is accurate.
    out : str or Path, optional
        A folder for the checkpoints and the finished run. By default nothing is written.
    device : str or torch.device, default "auto"
        "cpu", "cuda" or "cuda:N". "auto" takes a GPU if there is one.
    resume : bool, default False
        Go on with the run in `out`, if there is one. Its settings must be the same. A finished run is just loaded.
    overwrite : bool, default False
        Replace the run in `out`, once the new one has finished.
    detector : bool, default True
        Fit the outlier detector that `score` needs. With `resume`, this adds one to a finished run.
    keep_data : bool, optional
        Save the observations in `out`, for `Run.load_data`. By default, tensors of up to 128 MiB are saved, and data
        that can be read from its files again is not. Covariates are always saved.
    variant : str, optional
        A name for reports. `compare` takes runs of one name as seeds of one model.
    loss : pyro.infer.ELBO, optional
        Such as `Trace_ELBO(num_particles=4)`. The default is `TraceMeanField_ELBO`.
    callback : callable, optional
        It gets the metrics of each validation, as a dict. If it returns True, the run finishes there.
    steps : int, optional
        The length of the run, in batches.
    epochs : int, optional
        Its length in passes over the data, in place of `steps`.
    batch_size : int, optional
        Observations in a step.
    learning_rate : float, optional
        Adam's highest rate.
    rate_schedule : {"constant", "one-cycle"}, optional
        "one-cycle" raises the rate over the first tenth of the run, and then lowers it to 0.
    weight_decay : float, optional
        Adam's weight decay.
    clip_norm : float, optional
        A gradient that is longer than this is scaled down to it.
    beta_z : float, str or Anneal, optional
        The weight of the KL term of z: a number, a schedule, or one as text, "START:END".
    beta_s : float, str or Anneal, optional
        The same for s.
    fading : float, optional
        The share of each batch that the encoder also sees at a lower contrast. 0 turns that off.
    warm_start : bool, optional
        Start a linear decoder from the data's independent components.
    check_every : int, optional
        Steps between validations. Each one also saves a checkpoint.
    check_images : int, optional
        The most observations that a validation uses.
    patience : int, optional
        Stop after this many validations without a better loss.
    seed : int, optional
        It fixes the order of the batches and the noise. The preset's is 0.
    tuned : bool, optional
        False takes each step through stock Pyro, in float32, which is slower.

    Returns
    -------
    Run
        It holds a copy of the trained model, so training `vae` further does not change it.

    Raises
    ------
    EavaeError
        If a setting or the data does not suit the model, `out` holds something else, or the loss stops being finite.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20, detector=False, out="run")
    >>> run.metrics["step"].tolist()
    [20]
    """
    choices = {name: value for name, value in locals().items() if name in PLAN_OPTIONS and value is not None}
    if resume and (overwrite or out is None):
        raise UsageError("resume needs the run's folder as out, and cannot go with overwrite.")
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function of one dict, and this is {callback!r:.60}.")
    folder = None if out is None else RunFolder(out)
    detach_from_runs(vae)
    run, data = plan_run(vae, data, choices, folder if resume else None, loss, keep_data, variant, bool(detector))
    run = run._replace(path=folder.path.resolve() if folder else None)
    if detector:
        from pyro_eavae.outliers.detector import check_detectable  # late: the core stands without its applications

        check_detectable(data)
    vae.to(pick_device(device))
    vae.training_size, plan = len(data.train), run.settings.plan
    loss = choose_loss(vae, data, plan, loss)

    with ONE_PROGRAM_AT_A_TIME, at_most(threads_for(vae, plan)), process_group(vae.device), ExitStack() as stack:
        if folder:
            on_rank_zero(folder.require_no_foreign_files)
            on_rank_zero(lambda: stack.enter_context(claimed([folder], resume, overwrite)))
        if start := on_rank_zero(lambda: begin(folder, run, vae, data, resume)):
            vae.provenance = run  # from the first step on, the model has seen this data
            save = folder.in_training().write_checkpoint if folder else lambda _: None
            state = train(vae, data, plan, start, save, loss, callback)
            finished, tensors = on_rank_zero(lambda: _finish(folder, run, vae, data, state))
            result = Run(vae, finished, pd.DataFrame(state.history), folder.path if folder else None, tensors)
        else:
            assert folder
            on_rank_zero(lambda: _complete(folder, vae, data, detector))
            result = load(folder.path, vae.device, into=vae)
    result._data = data
    detach_from_runs(vae)
    return result


def _finish(
    folder: RunFolder | None, run: Provenance, vae: EAVAE, data: Data, state: Checkpoint
) -> tuple[Provenance, Tensors]:
    """Measure the trained model, and save it. It returns the finished run and its detector."""
    check = check_guide(vae, data.observations("val", subsample_rows(len(data.val), MOST_OBSERVATIONS)))
    results = {"checks": len(state.history), "learned_priors": learned_priors(vae), "guide_check": check}
    finished = run._replace(settings=run.settings.model_copy(update=results))
    detector = _fit_detector(vae, data) if run.settings.has_detector else {}
    if folder:
        folder.in_training().finish(finished, state, detector)
        _complete(folder, vae, data, detector=False)
    return finished, detector


def _complete(folder: RunFolder, vae: EAVAE, data: Data, detector: bool) -> None:
    """Put a finished run in its place, and give it a detector if it lacks one that is asked for."""
    if folder.successor.is_finished():
        folder.promote_successor()
    if detector and not (saved := folder.read_manifest()).has_detector:
        folder.write_tensors(DETECTOR, _fit_detector(load(folder.path, vae.device, into=vae).vae, data))
        folder.write_manifest(saved.model_copy(update={"has_detector": True}))


def _fit_detector(vae: EAVAE, data: Data) -> Tensors:
    from pyro_eavae.outliers.detector import fit_detector  # late: the core stands without its applications

    return fit_detector(vae, data)
