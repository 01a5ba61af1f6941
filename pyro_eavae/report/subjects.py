"""The runs that a report is about: their labels, and what the reader must know about them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyro_eavae.errors import UsageError
from pyro_eavae.models.priors import prior_variance
from pyro_eavae.runs.run import Run


def label_runs(runs: Run | Sequence[Run]) -> dict[str, Run]:
    """By model name or, where two share one, by folder."""
    runs = [runs] if isinstance(runs, Run) else runs
    if not runs:
        raise UsageError("Give at least one run.")
    by_name = [run.name for run in runs]
    by_folder = [run.path.resolve().name if run.path else run.name for run in runs]
    numbered = [f"{label} ({number})" for number, label in enumerate(by_folder, 1)]
    return dict(zip(next(labels for labels in (by_name, by_folder, numbered) if len(set(labels)) == len(runs)), runs))


def data_name(run: Run) -> str:
    if (source := run.settings.data.source) is None:
        return "the given images"
    name = Path(source.name).name
    return f"{Path(source.substitute).name} (standing in for {name})" if source.substitute else name


def describe(label: str, run: Run) -> str:
    settings = run.settings.architecture
    noise = f"σ {run.vae.noise_level:.3g}" if settings.likelihood == "normal" else "Bernoulli pixels"
    stand_in = (
        ""
        if prior_variance(run.vae.latent_prior)[1]
        else (" Its latent prior has no finite variance, so that of the Normal with the same quartiles stands in.")
    )
    return (
        f"{label}: {settings.shape[2]}×{settings.shape[1]} images from {data_name(run)}, {settings.latents} latents, "
        f"{noise}, {settings.encoder} encoder, {settings.preset} preset, {int(run.metrics['step'].iloc[-1]):,} steps, "
        f"seed {run.settings.plan.seed}.{stand_in}"
    )


def settings_of(runs: dict[str, Run]) -> dict[str, Any]:
    return {label: run.settings.model_dump(mode="json") for label, run in runs.items()}


def same_test_images(first: Run, second: Run) -> bool:
    a, b = first.load_data().test, second.load_data().test
    return a.shape == b.shape and a[:256].allclose(b[:256], atol=1e-3)
