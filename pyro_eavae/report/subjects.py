"""The runs that a report is about: their labels, and what the reader must know about them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyro_eavae.errors import UsageError
from pyro_eavae.models.prior_facts import prior_variance
from pyro_eavae.runs.manifest import learned_priors
from pyro_eavae.runs.run import Run

WHITENING = "Whitening makes fine and coarse detail equally strong, so the patches look like edges."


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


def describe(runs: dict[str, Run]) -> list[str]:
    """A paragraph for each run."""
    paragraphs = [_describe_one(label, run) for label, run in runs.items()]
    if any(run.preparation.whitening is not None for run in runs.values()):
        paragraphs.append(WHITENING)
    return paragraphs


def _describe_one(label: str, run: Run) -> str:
    settings, plan = run.settings.architecture, run.settings.plan
    scales = f" of which {settings.scales} are scales" if settings.scales > 1 else ""
    model = "an EA-VAE" if run.vae.scale.count else "a plain VAE"
    kind = "images" if run.preparation.whitening is None else "whitened patches"
    sentences = [
        f"{label}: {model} of {settings.shape[2]}×{settings.shape[1]} {kind} from {data_name(run)}, "
        f"{settings.latents} latents{scales}, {run.vae.pixels.describe()}, {settings.encoder} encoder, "
        f"{settings.preset} preset, {int(run.metrics['step'].iloc[-1]):,} steps, seed {plan.seed}."
    ]
    if plan.fading:
        sentences.append("Its encoder was also trained on faded images.")
    if parts := run.settings.own_code():
        sentences.append(f"Your own code: {', '.join(f'{part} {name}' for part, name in parts.items())}.")
    for site, values in learned_priors(run.vae).items():
        listed = "; ".join(f"{name} {value}" for name, value in values.items())
        sentences.append(f"Learned prior of {site}: {run.vae.priors[site].spec.name} with {listed}.")
    if not prior_variance(run.vae.latent.typical())[1]:
        sentences.append(
            "Its latent prior has no finite variance, so that of the Normal with the same quartiles stands in."
        )
    return " ".join(sentences)


def settings_of(runs: dict[str, Run]) -> dict[str, Any]:
    return {label: run.settings.model_dump(mode="json") for label, run in runs.items()}
