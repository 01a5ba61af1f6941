"""`fit`: settle the data, plan, train, measure the trained model, and save the run."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
from pyro.infer import ELBO

from pyro_eavae.batching import subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import ONE_PROGRAM_AT_A_TIME, pick_device, torch_defaults
from pyro_eavae.distributions.helpers import deep_copy
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.guide_check import MOST_OBSERVATIONS, check_guide
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.runs.folder import RunFolder, Tensors
from pyro_eavae.runs.manifest import Provenance, learned_priors
from pyro_eavae.runs.plan_run import plan_run
from pyro_eavae.runs.run import Run, load, load_weights
from pyro_eavae.runs.run_data import kept_tensors, settle_data
from pyro_eavae.settings import given
from pyro_eavae.threads import at_most
from pyro_eavae.training.distributed import on_rank_zero, process_group
from pyro_eavae.training.loop import Callback, Checkpoint, first_checkpoint, train
from pyro_eavae.training.plan import Anneal
from pyro_eavae.training.planning import choose_loss
from pyro_eavae.training.step import threads_for

Schedule = float | str | Anneal


@torch_defaults()
def fit(
    vae: EAVAE,
    data: Data,
    *,
    out: str | Path | None = None,
    device: str | torch.device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    detector: bool = True,
    keep_data: bool = False,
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
    keep_data : bool, default False
        Also save the observations, labels and covariates in `out`. With `resume`, this adds them to the run.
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
    options = given(locals())
    if resume and out is None:
        raise UsageError("resume needs the run's folder as out.")
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function of one dict, and this is {callback!r:.60}.")
    path, device = None if out is None else Path(out), pick_device(device)

    # Under torchrun every process trains, and the first alone reads and writes the folder.
    with ONE_PROGRAM_AT_A_TIME, process_group(device), ExitStack() as stack:
        folder = saved = None
        if path:
            folder, saved = on_rank_zero(lambda: stack.enter_context(RunFolder(path).claimed(resume, overwrite)))
        data = settle_data(vae, data, saved)
        run = plan_run(vae, data, options, saved)._replace(path=path and path.resolve())
        plan = run.settings.plan
        vae.to(device).training_size = len(data.train)
        loss = choose_loss(vae, data, plan, loss)
        stack.enter_context(at_most(threads_for(vae, plan)))

        if folder and run.settings.is_finished:
            result = load(folder.path, device, into=vae, data=data)
        else:
            state = on_rank_zero(folder.read_checkpoint if folder and saved else partial(begin, folder, run, vae, data))
            load_weights(vae, state.weights, path)
            vae.provenance = run  # from the first step on, the model has seen this data
            state = train(vae, data, plan, state, folder.write_checkpoint if folder else lambda _: None, loss, callback)
            run, fitted = on_rank_zero(lambda: _measure(run.with_settings(checks=len(state.history)), vae, data))
            result = Run(vae, run, pd.DataFrame(state.history), path, fitted, data)
            if folder:
                on_rank_zero(lambda: folder.finish(run, state.best, fitted, result.metrics))
        if folder and saved:
            _add_to(result, folder.path, detector, keep_data)
    result.path = path
    result._vae = deep_copy(vae)  # the caller keeps the model that was passed
    return result


def begin(folder: RunFolder | None, run: Provenance, vae: EAVAE, data: Data) -> Checkpoint:
    """Start a new run. Once its folder has this first checkpoint, it can be resumed."""
    if run.settings.has_detector:
        from pyro_eavae.outliers.detector import check_detectable  # late: the core stands without its applications

        check_detectable(data)
    with at_most(threads_for(vae, run.settings.plan)):
        state = first_checkpoint(vae, data, run.settings.plan)
    if folder:
        folder.start(run, kept_tensors(run, data))
        folder.write_checkpoint(state)
    return state


def _measure(run: Provenance, vae: EAVAE, data: Data) -> tuple[Provenance, Tensors]:
    """The run with its guide's check, and its outlier detector."""
    check = check_guide(vae, data.observations("val", subsample_rows(len(data.val), MOST_OBSERVATIONS)))
    run = run.with_settings(learned_priors=learned_priors(vae), guide_check=check)
    return run, _fit_detector(vae, data) if run.settings.has_detector else {}


def _add_to(run: Run, path: Path, detector: bool, keep_data: bool) -> None:
    """Give a run that was resumed the detector or the data that it lacks, if that is now asked for."""
    if lacks_detector := detector and not run.detector:
        run.detector = on_rank_zero(lambda: _fit_detector(run.vae, run.load_data()))
    if lacks_detector or (keep_data and not run.settings.data.is_kept):
        on_rank_zero(lambda: run.save(path, keep_data=keep_data, overwrite=True))


def _fit_detector(vae: EAVAE, data: Data) -> Tensors:
    from pyro_eavae.outliers.detector import check_detectable, fit_detector  # late, as above

    check_detectable(data)
    return fit_detector(vae, data)
