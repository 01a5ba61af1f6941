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
from pyro_eavae.report.panels import Curve, Dots, Heatmap, Histogram, Histograms, Panel, Pictures
from pyro_eavae.results import Variables


class Need(NamedTuple):
    what: str
    is_met: Callable[[Evaluation], bool]


SCALE = Need("a scale latent, and only one", lambda evaluation: evaluation.vae.scale.count == 1)
UNIT = Need("an informative unit", lambda evaluation: len(evaluation.informative) > 0)
UNITS = Need("three informative units", lambda evaluation: len(evaluation.informative) >= 3)
SET = Need("eight test observations", lambda evaluation: len(evaluation.x) >= 8)
PICTURES = Need("pictures, and not vectors", lambda evaluation: not evaluation.is_vectors)
ALONE = Need("a model without covariates", lambda evaluation: evaluation.batch.covariates is None)
WHOLE = Need("whole images with pixels from 0 to 1", lambda evaluation: evaluation.data.preparation.kind == "images")
CLASSES = Need("labels of 2 to 20 classes", lambda evaluation: 2 <= len(evaluation.classes) <= 20)
SMALL = Need("at most 64 latents", lambda evaluation: evaluation.vae.architecture.latents <= 64)
THREE = Need(
    "exactly 3 latents", lambda evaluation: evaluation.vae.architecture.latents == 3 and evaluation.vae.scale.count < 2
)
LINEAR = Need("a linear decoder of patches, or of vectors that are not counts", Evaluation.has_linear_responses)
WHITENED = Need("patches of a known whitening", lambda evaluation: evaluation.data.preparation.whitening is not None)
NOISE_LEVEL = {"σ": "noise_level"}
PRIOR_SD = {"prior": "prior_sd"}


class Experiment(NamedTuple):
    """`compare` takes the results of an EA-VAE and of its twin."""

    title: str
    compute: Callable[[Evaluation], Variables]
    needs: Sequence[Need]
    panels: Sequence[Panel]
    reading: str
    compare: Callable[[xr.Dataset, xr.Dataset], Variables] | None = None


EXPERIMENTS = {
    "contrast": Experiment(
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
    "filters": Experiment(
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
    "scale": Experiment(
        "The scale against contrast",
        scale_response,
        [SCALE],
        [
            Curve("s_mean", {"prior median": "prior_median"}, NOISE_LEVEL, interval=("s_low", "s_high"), points=True),
            Curve("s_sd", points=True, marks=NOISE_LEVEL),
        ],
        "s has a rank correlation of {rank_correlation} with contrast above the noise level.",
    ),
    "average": Experiment(
        "The average image",
        average_image,
        [PICTURES, ALONE, WHOLE],
        [
            Histogram("test_widths", log=True, marks={"average image": "average_width", **PRIOR_SD}),
            Pictures("pictures"),
        ],
        "the average image has width {average_width}, and a share of {share_wider} of test images are wider.",
    ),
    "morphing": Experiment(
        "Morphing between classes",
        morphing,
        [PICTURES, ALONE, WHOLE, CLASSES],
        [Curve("width", from_zero=False), Curve("peaks_by_window"), Pictures("blends")],
        "width peaks between the two classes for {peaks} of {pairs} pairs.",
    ),
    "corruption": Experiment(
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
        "the guide's width changes by a factor of {blur_ratio} under full blur, and of {noise_ratio} under full noise "
        "with rescaling; noise alone gives {noise_alone_ratio}, and rescaling alone {rescaling_alone_ratio}.",
    ),
    "domains": Experiment(
        "Foreign domains",
        foreign_domains,
        [PICTURES, ALONE, SET],
        [
            Histograms("widths", log=True, marks=PRIOR_SD),
            Dots("auroc", marks={"chance": 0.5}),
            Dots("scale"),
            Pictures("examples"),
        ],
        "the lowest AUROC of width, for another domain against the test set, is {lowest_auroc}.",
        compare=compare_sharpness,
    ),
    "latent-maps": Experiment(
        "Contrast across the latent space",
        latent_maps,
        [PICTURES, ALONE, THREE],
        [Heatmap("maps"), Heatmap("sphere")],
        "at fixed s, or on a plain VAE's evenest plane, decoded contrast varies by {evenest} of its mean.",
    ),
    "classifier": Experiment(
        "A classifier on samples of z",
        classifier_entropy,
        [PICTURES, ALONE, WHOLE, CLASSES, SMALL],
        [Curve("entropy"), Dots("domain_entropy")],
        "halfway between two classes, the prediction has an entropy of {mid_blend} nats.",
        compare=compare_entropy,
    ),
    "bow-ties": Experiment(
        "Bow-tie dependence",
        bow_ties,
        [ALONE, LINEAR, UNITS, SET],
        [Heatmap("histograms", log=False), Histogram("gaps", marks={"independent": 0})],
        "a unit's relative sd rises by {gap} when its partner is active, against {linear_gap} for linear responses.",
    ),
    "normalisation": Experiment(
        "Divisive normalisation",
        divisive_normalisation,
        [ALONE, LINEAR, UNITS, SET],
        [Histogram("weights", log=True)],
        "divisive normalisation with a median weight of {median_weight} explains {explained} of μ's variance.",
        compare=compare_weights,
    ),
    "suppression": Experiment(
        "The normalisation index",
        normalisation_index,
        [ALONE, LINEAR, UNITS, SET],
        [Curve("by_contrast", marks=NOISE_LEVEL), Curve("by_signal")],
        "above σ, its rank correlation is {contrast_correlation} with contrast and {signal_correlation} with ‖μ‖.",
    ),
    "gratings": Experiment(
        "Units as neurons, shown gratings (not in the paper)",
        gratings,
        [PICTURES, ALONE, LINEAR, WHITENED, UNIT],
        [
            Curve("response", log=False),
            Curve("variance", levels={"prior": 1}),
            Curve("tuning", log=False),
            Curve("by_size", log=False),
            Pictures("examples"),
        ],
        "the surround takes away {surround_suppression} of a unit's response, and an orthogonal grating "
        "{cross_suppression}; at four times the contrast, tuning is {broadening} times as wide.",
    ),
}
NAMES = dict(enumerate(EXPERIMENTS, 1))  # by the experiments' numbers


def select(only: Iterable[str | int] | str | int | None) -> list[int]:
    """The numbers of the experiments that have these names or numbers, or of all."""
    known = {str(key): number for number, name in NAMES.items() for key in (name, number)}
    wanted = split_at_commas(only)
    if unknown := [key for key in wanted if key not in known]:
        names = ", ".join(f"{number} {name}" for number, name in NAMES.items())
        raise UsageError(f"Unknown experiment {unknown[0]!r}. Give a number or a name: {names}.")
    return sorted({known[key] for key in wanted} or NAMES)


def split_at_commas(only: Iterable[str | int] | str | int | None) -> list[str]:
    items = [only] if isinstance(only, str | int) else only or []
    return [key.strip() for item in items for key in str(item).split(",") if key]
