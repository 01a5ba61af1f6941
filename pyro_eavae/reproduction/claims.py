"""The paper's claims, each with the figures that it rests on and the rule that judges it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import xarray as xr

from pyro_eavae.analysis.classifier import compare_entropy
from pyro_eavae.analysis.domains import OWN, SHUFFLED
from pyro_eavae.analysis.normalisation import compare_weights
from pyro_eavae.data.foreign import NATURAL, XRAYS
from pyro_eavae.reproduction import rules
from pyro_eavae.reproduction.studies import IMAGE_MODELS, PATCH_MODELS

Measure = Callable[[xr.Dataset, xr.Dataset], Iterable[Any]]
MAIN_MODEL = PATCH_MODELS[0]
WITH_CONTRAST = [
    *(("patches", model) for model in PATCH_MODELS),
    *((study, IMAGE_MODELS[0]) for study in ("cmnist", "cfashionmnist", "cchestmnist")),
]
OTHER_DOMAINS = [*(("mnist", name) for name in (SHUFFLED, "fashionmnist", XRAYS, NATURAL)), ("chestmnist", NATURAL)]


class Claim(NamedTuple):
    """`measure` takes figures from an EA-VAE's result and its twin's. `ours` shows them, and `holds` judges them."""

    experiment: int
    study: str
    text: str
    paper: str
    measure: Measure
    ours: str
    rule: str
    holds: Callable[..., bool]
    model: str = IMAGE_MODELS[0]


def _of_the_eavae(*names: str) -> Measure:
    return lambda scaled, _: [scaled[name] for name in names]


def _of_the_twin(*names: str) -> Measure:
    return lambda _, plain: [plain[name] for name in names]


def _of_both(*names: str, **where: str) -> Measure:
    return lambda scaled, plain: [result[name].sel(where) for result in (scaled, plain) for name in names]


def _informative_shares(scaled: xr.Dataset, plain: xr.Dataset) -> Iterable[Any]:
    return [result["informative_units"] / result["units"] for result in (scaled, plain)]


def _spreads_of_width(scaled: xr.Dataset, _plain: xr.Dataset) -> Iterable[Any]:
    return scaled["width_spread"].sel(domain=[SHUFFLED, OWN]).values


def _entropies_and_their_test(scaled: xr.Dataset, plain: xr.Dataset) -> Iterable[Any]:
    return [scaled["mid_blend"], plain["mid_blend"], *compare_entropy(scaled, plain).to_dataarray().values]


def _weights_and_their_distance(scaled: xr.Dataset, plain: xr.Dataset) -> Iterable[Any]:
    return [scaled["median_weight"], plain["median_weight"], compare_weights(scaled, plain)["distance"]]


CLAIMS = [
    *(
        Claim(
            experiment=1,
            study=study,
            model=model,
            text="Noise variance starts at the prior's and falls with contrast, in the EA-VAE only",
            paper="1.09 → 0.12 (VAE 0.17 → 0.24)" if model == MAIN_MODEL else "falls",
            measure=_of_both("blank", "top_tenth"),
            ours="{} → {} (VAE {} → {})",
            rule="blank 0.8 to 1.25 of the prior and top tenth at most half of that; not so for the twin",
            holds=rules.noise_variance_falls,
        )
        for study, model in WITH_CONTRAST
    ),
    Claim(
        experiment=1,
        study="patches",
        model=MAIN_MODEL,
        text="The signal mean saturates in the EA-VAE only",
        paper="saturates",
        measure=_of_both("late_growth"),
        ours="×{} over the top quarter of contrast (VAE ×{})",
        rule="at most ×1.25, and the twin above that",
        holds=rules.signal_mean_saturates,
    ),
    *(
        Claim(
            experiment=2,
            study="patches",
            model=model,
            text="Filters are localised and oriented in both models",
            paper="both are",
            measure=_of_both("localisation", "orientation"),
            ours="localisation {}, orientation {} (VAE {}, {})",
            rule="at least 0.7 and 0.6 in both",
            holds=rules.filters_are_edges,
        )
        for model in PATCH_MODELS
    ),
    Claim(
        experiment=2,
        study="patches",
        model=MAIN_MODEL,
        text="Only some of the units are informative",
        paper="0.61 (VAE 0.64)",
        measure=_informative_shares,
        ours="{} (VAE {})",
        rule="a share of 0.5 to 0.8 in both",
        holds=rules.some_units_are_informative,
    ),
    *(
        Claim(
            experiment=3,
            study=study,
            model=model,
            text="s rises with contrast",
            paper="rises",
            measure=_of_the_eavae("rank_correlation"),
            ours="rank correlation {}",
            rule="at least 0.9",
            holds=rules.scale_follows_contrast,
        )
        for study, model in WITH_CONTRAST
    ),
    Claim(
        experiment=3,
        study="patches",
        model=MAIN_MODEL,
        text="s is near 0 below the noise level",
        paper="near 0",
        measure=_of_the_eavae("s_below_noise", "s_above_noise"),
        ours="{} below σ, {} above",
        rule="below is at most a quarter of above",
        holds=rules.scale_vanishes_in_noise,
    ),
    Claim(
        experiment=4,
        study="mnist",
        text="Few test images are wider than the average image",
        paper="0.0001 (VAE 0.49)",
        measure=_of_both("share_wider"),
        ours="{} (VAE {})",
        rule="at most 0.03, and below the twin's",
        holds=rules.average_digit_is_widest,
    ),
    Claim(
        experiment=4,
        study="chestmnist",
        text="Fewer test images are wider than the average image",
        paper="0.12 (VAE 0.33)",
        measure=_of_both("share_wider"),
        ours="{} (VAE {})",
        rule="at most 0.15, and below the twin's",
        holds=rules.average_xray_is_wide,
    ),
    Claim(
        experiment=5,
        study="mnist",
        text="Width peaks between two classes",
        paper="44 of 45",
        measure=_of_the_eavae("peaks", "pairs", "central_peaks"),
        ours="{} of {} ({} within ½ ± ¼)",
        rule="at least 41 in 45",
        holds=rules.width_peaks_between_classes,
    ),
    Claim(
        experiment=5,
        study="mnist",
        text="In the plain VAE it seldom does",
        paper="14 of 45",
        measure=_of_the_twin("peaks", "pairs"),
        ours="{} of {}",
        rule="fewer than half",
        holds=rules.plain_width_seldom_peaks,
    ),
    *(
        Claim(
            experiment=6,
            study=study,
            text="Width rises under blur and noise, and more than in the VAE",
            paper=paper,
            measure=_of_both("blur_ratio", "noise_ratio"),
            ours="blur ×{}, noise ×{} (VAE ×{}, ×{})",
            rule="both at least ×2, and above the twin's",
            holds=rules.corruption_widens,
        )
        for study, paper in [("chestmnist", "rises (VAE flat)"), ("mnist", "not shown")]
    ),
    *(
        Claim(
            experiment=7,
            study=study,
            text=f"The posterior is wide on another domain: {domain}",
            paper="wide",
            measure=_of_both("auroc", domain=domain),
            ours="AUROC of width {} (VAE {})",
            rule="at least 0.85, and above the twin's",
            holds=rules.other_domain_widens,
        )
        for study, domain in OTHER_DOMAINS
    ),
    Claim(
        experiment=7,
        study="patches",
        model=MAIN_MODEL,
        text="A patch model's two modes of width become one on shuffled patches",
        paper="one mode",
        measure=_spreads_of_width,
        ours="interquartile range {}, against {} on patches",
        rule="at most half",
        holds=rules.shuffling_leaves_one_mode,
    ),
    Claim(
        experiment=8,
        study="cmnist-3d",
        text="At fixed s contrast is even; in the VAE it varies on every plane",
        paper="even",
        measure=_of_both("evenest"),
        ours="sd / mean {} (VAE's evenest plane {})",
        rule="at most half the twin's",
        holds=rules.contrast_is_even_at_fixed_scale,
    ),
    Claim(
        experiment=9,
        study="mnist",
        text="The classifier is less sure between two classes",
        paper="1.12 nats (VAE 0.73), p < 1e-15",
        measure=_entropies_and_their_test,
        ours="{} nats (VAE {}), t = {}, p = {}",
        rule="above the twin's, with t > 0 and p < 0.001",
        holds=rules.classifier_hesitates_between_classes,
    ),
    *(
        Claim(
            experiment=9,
            study="mnist",
            text=f"The classifier is less sure on another domain: {domain}",
            paper=paper,
            measure=_of_both("domain_entropy", domain=domain),
            ours="{} nats (VAE {})",
            rule="above the twin's",
            holds=rules.classifier_hesitates_on_other_domain,
        )
        for domain, paper in [(XRAYS, "1.79 nats (VAE 0.60)"), (SHUFFLED, "1.23 nats (VAE 0.56)")]
    ),
    Claim(
        experiment=10,
        study="patches",
        model=MAIN_MODEL,
        text="Bow-tie dependence is weaker in the EA-VAE",
        paper="smaller gap",
        measure=_of_both("gap"),
        ours="gap {} (VAE {})",
        rule="below the twin's",
        holds=rules.bow_ties_are_weaker,
    ),
    Claim(
        experiment=11,
        study="patches",
        model=MAIN_MODEL,
        text="Normalisation weights are larger in the EA-VAE",
        paper="KS distance 0.598 ± 0.153",
        measure=_weights_and_their_distance,
        ours="median {} (VAE {}), KS distance {}",
        rule="a larger median, and a distance of at least 0.3",
        holds=rules.normalisation_is_stronger,
    ),
    Claim(
        experiment=12,
        study="patches",
        model=MAIN_MODEL,
        text="The normalisation index falls with contrast and ‖μ‖, in the EA-VAE only",
        paper="falls",
        measure=_of_both("contrast_correlation", "signal_correlation"),
        ours="rank correlations {}, {} (VAE {}, {})",
        rule="both below −0.3, and neither of the twin's",
        holds=rules.normalisation_index_falls,
    ),
]
