"""The runs that a report is about: their labels, and what the reader must know about them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyro_eavae.distributions.helpers import elementwise
from pyro_eavae.distributions.summaries import prior_variance
from pyro_eavae.errors import EavaeError
from pyro_eavae.files import without_paths
from pyro_eavae.infer.guide_check import GuideCheck
from pyro_eavae.infer.sites import read_sites
from pyro_eavae.runs.run import Run

PSEUDO = "Cross-entropy on grey pixels is no density, so log p(x) is a pseudo-likelihood, and replicates are means."
WHITENING = "Whitening makes fine and coarse detail equally strong, so the patches look like edges."


def data_name(run: Run) -> str:
    if (source := run.settings.data.source) is None:
        return "the given data"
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
    shape = settings.shape
    observations = f"vectors of {shape[0]} dimensions" if len(shape) == 1 else f"{shape[2]}×{shape[1]} {kind}"
    noise = "" if run.settings.own_parts else f"{run.vae.parts.likelihood.describe()}, "
    sentences = [
        f"{label}: {model} of {observations} from {data_name(run)}, {settings.latents} latents{scales}, "
        f"{noise}{settings.encoder} encoder, {settings.preset} preset, "
        f"{int(run.metrics['step'].iloc[-1]):,} steps, seed {plan.seed}."
    ]
    if not run.settings.is_finished:
        sentences.append(f"It stopped or diverged before its {plan.steps:,} steps were done.")
    if run.settings.data.covariates:
        sentences.append("It is conditioned on covariates.")
    if run.vae.queries.measure == "pseudo-likelihood":
        sentences.append(PSEUDO)
    if plan.fading:
        sentences.append("Its encoder was also trained on faded observations.")
    if parts := run.settings.own_parts:
        sentences.append(f"Your own code: {', '.join(f'{part} {name}' for part, name in parts.items())}.")
        sentences.append(f"A trace of its model shows {', '.join(_describe_sites(run))}.")
    for site, values in run.settings.learned_priors.items():
        listed = "; ".join(f"{name} {value}" for name, value in values.items())
        sentences.append(f"The learned prior of {site} has {listed}.")
    if not prior_variance(run.vae.queries.prior_of("z"))[1]:
        sentences.append("Its latent prior has no variance, so that of the Normal with the same quartiles stands in.")
    return " ".join([*sentences, _describe_guide(guide_check_of(run))])


def _describe_sites(run: Run) -> Iterator[str]:
    """A user's code may replace any of our parts, so only a trace can say what the model is."""
    for name, site in read_sites(run.vae).items():
        role = "observed" if site.is_observed else "latent" if site.is_local else "global latent"
        if site.in_model:
            yield f"{name} ~ {type(elementwise(site.example)).__name__} ({role}, size {site.size:,})"


def guide_check_of(run: Run) -> GuideCheck | None:
    """That of the run's training, unless its model has changed since."""
    try:
        run.require_unchanged()
    except EavaeError:
        return None
    return run.settings.guide_check


def _describe_guide(check: GuideCheck | None) -> str:
    if check is None or not check.coverage:
        return "No guide check could vouch for its guide, so each posterior is refined by default."
    held = " and ".join(f"{share:.0%} ({site})" for site, share in check.coverage.items())
    found = f"the guide's own 90% intervals hold an estimated {held} of the model's posterior"
    if check.passed:
        return f"Its guide passed the guide check: {found}."
    return f"Its guide did not pass the guide check: {found}. So each posterior is refined by default."


def settings_of(runs: dict[str, Run]) -> dict[str, Any]:
    return {label: without_paths(run.settings.model_dump(mode="json")) for label, run in runs.items()}
