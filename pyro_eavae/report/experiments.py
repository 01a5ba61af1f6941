"""The table of experiments: what each needs, what computes it, and how it is shown."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import xarray as xr

from pyro_eavae.errors import UsageError
from pyro_eavae.experiments.ambiguity import average_image, corruption, morphing
from pyro_eavae.experiments.classifier import classifier_entropy, compare_entropy
from pyro_eavae.experiments.contrast import contrast_response, scale_response
from pyro_eavae.experiments.domains import compare_sharpness, foreign_domains
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.experiments.gratings import gratings
from pyro_eavae.experiments.normalisation import bow_ties, compare_weights, divisive_normalisation, normalisation_index
from pyro_eavae.experiments.representation import filters, latent_maps
from pyro_eavae.report.panels import Curve, Dots, Heatmap, Histogram, Panel, Pictures, Scatter


class Need(NamedTuple):
    what: str
    is_met: Callable[[Evaluation], bool]


def _has_patch_filters(evaluation: Evaluation) -> bool:
    return evaluation.filters is not None and evaluation.data.like == "patches"


SCALE = Need("a scale latent, and only one", lambda evaluation: evaluation.vae.scale.count == 1)
UNIT = Need("an informative unit", lambda evaluation: len(evaluation.informative) > 0)
UNITS = Need("three informative units", lambda evaluation: len(evaluation.informative) >= 3)
SET = Need("eight test observations", lambda evaluation: len(evaluation.x) >= 8)
PICTURES = Need("pictures, and not vectors", lambda evaluation: not evaluation.is_vectors)
ALONE = Need("a model without covariates", lambda evaluation: evaluation.batch.covariates is None)
WHOLE = Need("whole images with pixels from 0 to 1", lambda evaluation: evaluation.data.preparation.kind == "images")
CLASSES = Need(
    "labels of 2 to 20 classes",
    lambda evaluation: evaluation.labels is not None and 2 <= len(evaluation.labels.unique()) <= 20,
)
SMALL = Need("at most 64 latents", lambda evaluation: evaluation.vae.architecture.latents <= 64)
THREE = Need(
    "exactly 3 latents", lambda evaluation: evaluation.vae.architecture.latents == 3 and evaluation.vae.scale.count < 2
)
LINEAR = Need(
    "a linear decoder of patches, or of vectors that are not counts",
    lambda evaluation: evaluation.is_linear if evaluation.is_vectors else _has_patch_filters(evaluation),
)
WHITENING = Need(
    "patches whose whitening is known", lambda evaluation: evaluation.data.preparation.whitening is not None
)
PRIOR_SD = {"prior": "prior_sd"}


class Experiment(NamedTuple):
    """Its number is its place in the table. `compare` takes the results of an EA-VAE and of its twin."""

    name: str
    title: str
    compute: Callable[[Evaluation], xr.Dataset]
    needs: Sequence[Need]
    panels: Sequence[Panel]
    reading: str
    tabled: Sequence[str] = ()
    compare: Callable[[xr.Dataset, xr.Dataset], xr.Dataset] | None = None

    @property
    def number(self) -> int:
        return EXPERIMENTS.index(self) + 1

    def unmet(self, evaluation: Evaluation) -> Need | None:
        return next((need for need in self.needs if not need.is_met(evaluation)), None)


EXPERIMENTS = [
    Experiment(
        "contrast",
        "Uncertainty against contrast",
        contrast_response,
        [UNIT],
        [
            Curve("faded_variance", levels={"prior": 1}),
            Curve("noise_variance", levels={"prior": 1}),
            Curve("signal_mean"),
            Curve("signal_variance"),
        ],
        "noise variance is {blank} of the prior's on a blank, and {top_tenth} in the top tenth by contrast.",
    ),
    Experiment(
        "filters",
        "Reconstructions and filters",
        filters,
        [],
        [
            Pictures("columns", each=True),
            Pictures("receptive_fields", each=True),
            Pictures("reconstructions"),
            Histogram("unit_effect", log=True, marks={"informative above": "threshold"}),
        ],
        "{informative_units} of {units} units are informative; their filters have localisation {localisation} and "
        "orientation {orientation}.",
    ),
    Experiment(
        "scale",
        "The scale against contrast",
        scale_response,
        [SCALE],
        [
            Scatter(
                "s_mean",
                interval=("s_low", "s_high"),
                levels={"prior median": "prior_median"},
                marks={"σ": "noise_level"},
            ),
            Scatter("s_sd", marks={"σ": "noise_level"}),
        ],
        "s has a rank correlation of {rank_correlation} with contrast above the noise level.",
    ),
    Experiment(
        "average",
        "The average image",
        average_image,
        [PICTURES, ALONE, WHOLE],
        [
            Histogram("test_widths", log=True, marks={"average image": "average_width", **PRIOR_SD}),
            Pictures("pictures"),
        ],
        "the average image has width {average_width}, and a share of {share_wider} of test images are wider.",
    ),
    Experiment(
        "morphing",
        "Morphing between classes",
        morphing,
        [PICTURES, ALONE, WHOLE, CLASSES],
        [Curve("width", levels=PRIOR_SD), Curve("peaks_by_window"), Pictures("blends")],
        "width peaks between the two classes for {peaks} of {pairs} pairs.",
    ),
    Experiment(
        "corruption",
        "Blur and noise",
        corruption,
        [PICTURES, ALONE, WHOLE],
        [
            Curve("blur_width", levels=PRIOR_SD, marks={"variance 16": 4}),
            Curve("noise_controls", levels=PRIOR_SD),
            Curve("blur_scale", marks={"variance 16": 4}),
            Curve("noise_scale"),
            Pictures("examples"),
        ],
        "width changes by a factor of {blur_ratio} under full blur, and of {noise_ratio} under full noise with "
        "rescaling; noise alone gives {noise_alone_ratio}, and rescaling alone {rescaling_alone_ratio}.",
    ),
    Experiment(
        "domains",
        "Foreign domains",
        foreign_domains,
        [PICTURES, ALONE, SET],
        [
            Histogram("widths", by="domain", log=True, marks=PRIOR_SD),
            Dots("auroc", levels={"chance": 0.5}),
            Dots("scale"),
            Pictures("examples"),
        ],
        "the lowest AUROC of width, for another domain against the test set, is {lowest_auroc}.",
        tabled=["domain"],
        compare=compare_sharpness,
    ),
    Experiment(
        "latent-maps",
        "Contrast across the latent space",
        latent_maps,
        [PICTURES, ALONE, THREE],
        [Heatmap("maps"), Heatmap("sphere")],
        "at fixed s, or on a plain VAE's evenest plane, decoded contrast varies by {evenest} of its mean.",
        tabled=["plane"],
    ),
    Experiment(
        "classifier",
        "A classifier on samples of z",
        classifier_entropy,
        [PICTURES, ALONE, WHOLE, CLASSES, SMALL],
        [Curve("entropy"), Dots("domain_entropy")],
        "halfway between two classes, the prediction has an entropy of {mid_blend} nats.",
        tabled=["domain"],
        compare=compare_entropy,
    ),
    Experiment(
        "bow-ties",
        "Bow-tie dependence",
        bow_ties,
        [ALONE, LINEAR, UNITS, SET],
        [Heatmap("histograms"), Histogram("gaps", marks={"independent": 0})],
        "a unit's relative sd rises by {gap} when its partner is active, against {linear_gap} for linear responses.",
    ),
    Experiment(
        "normalisation",
        "Divisive normalisation",
        divisive_normalisation,
        [ALONE, LINEAR, UNITS, SET],
        [Histogram("weights", log=True)],
        "divisive normalisation with a median weight of {median_weight} explains {explained} of μ's variance.",
        compare=compare_weights,
    ),
    Experiment(
        "suppression",
        "The normalisation index",
        normalisation_index,
        [ALONE, LINEAR, UNITS, SET],
        [Curve("by_contrast", marks={"σ": "noise_level"}), Curve("by_signal")],
        "above σ, its rank correlation is {contrast_correlation} with contrast and {signal_correlation} with ‖μ‖.",
    ),
    Experiment(
        "gratings",
        "Units as neurons, shown gratings (not in the paper)",
        gratings,
        [PICTURES, ALONE, LINEAR, WHITENING, UNIT],
        [
            Curve("response", linear=True),
            Curve("variance", levels={"prior": 1}),
            Curve("tuning", linear=True),
            Curve("by_size", linear=True),
            Pictures("examples"),
        ],
        "the surround takes away {surround_suppression} of a unit's response, and an orthogonal grating "
        "{cross_suppression}; at four times the contrast, tuning is {broadening} times as wide.",
    ),
]


def select(only: Iterable[str | int] | str | int | None) -> list[Experiment]:
    """The experiments with these names or numbers, or all of them."""
    if not only and only != 0:
        return EXPERIMENTS
    known = {key: experiment for experiment in EXPERIMENTS for key in (experiment.name, str(experiment.number))}
    wanted = split_choices(only)
    if unknown := [key for key in wanted if key not in known]:
        names = ", ".join(f"{experiment.number} {experiment.name}" for experiment in EXPERIMENTS)
        raise UsageError(f"Unknown experiment {unknown[0]!r}. Give a number or a name: {names}.")
    return [experiment for experiment in EXPERIMENTS if any(known[key] is experiment for key in wanted)]


def split_choices(only: Iterable[str | int] | str | int) -> list[str]:
    return [key.strip() for item in ([only] if isinstance(only, str | int) else only) for key in str(item).split(",")]
