"""The paper's claims, each with the figures that it rests on and the rule that judges it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import xarray as xr

from pyro_eavae.analysis.classifier import compare_entropy
from pyro_eavae.analysis.domains import OWN, SHUFFLED
from pyro_eavae.analysis.normalisation import compare_weights
from pyro_eavae.data.foreign import NATURAL, XRAYS
from pyro_eavae.reproduction.studies import IMAGE_MODELS, PATCH_MODELS

Measure = Callable[[xr.Dataset, xr.Dataset], Iterable[Any]]
AUGMENTED = ("cmnist", "cfashionmnist", "cchestmnist")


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


def _own(*names: str) -> Measure:
    return lambda scaled, _: [scaled[name] for name in names]


def _both(*names: str, **where: str) -> Measure:
    return lambda *results: [result[name].sel(where) for result in results for name in names]


def _falls(blank: float, top: float) -> bool:
    return 0.8 <= blank <= 1.25 and top <= blank / 2


def _narrows(study: str, model: str, paper: str) -> Claim:
    return Claim(
        1, study, "Noise variance starts at the prior's and falls with contrast, in the EA-VAE only", paper,
        _both("blank", "top_tenth"), "{} → {} (VAE {} → {})",
        "blank 0.8 to 1.25 of the prior and top tenth at most half of that; not so for the twin",
        lambda blank, top, plain_blank, plain_top: (
            _falls(blank, top) and not _falls(plain_blank, plain_top)
        ),
        model,
    )  # fmt: skip


def _follows(study: str, model: str) -> Claim:
    return Claim(
        3, study, "s rises with contrast", "rises", _own("rank_correlation"), "rank correlation {}", "at least 0.9",
        lambda correlation: correlation >= 0.9, model,
    )  # fmt: skip


def _widens(study: str, domain: str) -> Claim:
    return Claim(
        7, study, f"The posterior is wide on another domain: {domain}", "wide",
        _both("auroc", domain=domain), "AUROC of width {} (VAE {})", "at least 0.85, and above the twin's",
        lambda scaled, plain: scaled >= 0.85 and scaled > plain,
    )  # fmt: skip


def _hesitates(domain: str, paper: str) -> Claim:
    return Claim(
        9, "mnist", f"The classifier is less sure on another domain: {domain}", paper,
        _both("domain_entropy", domain=domain), "{} nats (VAE {})", "above the twin's",
        lambda scaled, plain: scaled > plain,
    )  # fmt: skip


# fmt: off
CLAIMS = [
    _narrows("patches", PATCH_MODELS[0], "1.09 → 0.12 (VAE 0.17 → 0.24)"),
    *(_narrows("patches", model, "falls") for model in PATCH_MODELS[1:]),
    *(_narrows(study, IMAGE_MODELS[0], "falls") for study in AUGMENTED),
    Claim(1, "patches", "The signal mean saturates in the EA-VAE only", "saturates",
          _both("late_growth"), "×{} over the top quarter of contrast (VAE ×{})",
          "at most ×1.25, and the twin above that",
          lambda scaled, plain: scaled <= 1.25 < plain, PATCH_MODELS[0]),
    *(Claim(2, "patches", "Filters are localised and oriented in both models", "both are",
            _both("localisation", "orientation"), "localisation {}, orientation {} (VAE {}, {})",
            "at least 0.7 and 0.6 in both", lambda a, b, c, d: min(a, c) >= 0.7 and min(b, d) >= 0.6, model)
      for model in PATCH_MODELS),
    Claim(2, "patches", "Only some of the units are informative", "0.61 (VAE 0.64)",
          lambda *results: [result["informative_units"] / result["units"] for result in results], "{} (VAE {})",
          "a share of 0.5 to 0.8 in both",
          lambda *shares: all(0.5 <= share <= 0.8 for share in shares), PATCH_MODELS[0]),
    *(_follows("patches", model) for model in PATCH_MODELS),
    *(_follows(study, IMAGE_MODELS[0]) for study in AUGMENTED),
    Claim(3, "patches", "s is near 0 below the noise level", "near 0",
          _own("s_below_noise", "s_above_noise"), "{} below σ, {} above", "below is at most a quarter of above",
          lambda below, above: below <= above / 4, PATCH_MODELS[0]),
    Claim(4, "mnist", "Few test images are wider than the average image", "0.0001 (VAE 0.49)",
          _both("share_wider"), "{} (VAE {})", "at most 0.03, and below the twin's",
          lambda scaled, plain: scaled <= 0.03 and scaled < plain),
    Claim(4, "chestmnist", "Fewer test images are wider than the average image", "0.12 (VAE 0.33)",
          _both("share_wider"), "{} (VAE {})", "at most 0.15, and below the twin's",
          lambda scaled, plain: scaled <= 0.15 and scaled < plain),
    Claim(5, "mnist", "Width peaks between two classes", "44 of 45",
          _own("peaks", "pairs", "central_peaks"), "{} of {} ({} within ½ ± ¼)", "at least 41 in 45",
          lambda peaks, pairs, _: peaks * 45 >= 41 * pairs),
    Claim(5, "mnist", "In the plain VAE it seldom does", "14 of 45",
          lambda _, plain: [plain["peaks"], plain["pairs"]], "{} of {}", "fewer than half",
          lambda peaks, pairs: peaks < pairs / 2),
    *(Claim(6, study, "Width rises under blur and noise, and more than in the VAE", paper,
            _both("blur_ratio", "noise_ratio"), "blur ×{}, noise ×{} (VAE ×{}, ×{})",
            "both at least ×2, and above the twin's", lambda a, b, c, d: min(a, b) >= 2 and a > c and b > d)
      for study, paper in [("chestmnist", "rises (VAE flat)"), ("mnist", "not shown")]),
    *(_widens("mnist", domain) for domain in (SHUFFLED, "fashionmnist", XRAYS, NATURAL)),
    _widens("chestmnist", NATURAL),
    Claim(7, "patches", "A patch model's two modes of width become one on shuffled patches", "one mode",
          lambda scaled, _: scaled["width_spread"].sel(domain=[SHUFFLED, OWN]).values,
          "interquartile range {}, against {} on patches", "at most half",
          lambda shuffled, own: shuffled <= own / 2, PATCH_MODELS[0]),
    Claim(8, "cmnist-3d", "At fixed s contrast is even; in the VAE it varies on every plane", "even",
          _both("evenest"), "sd / mean {} (VAE's evenest plane {})", "at most half the twin's",
          lambda scaled, plain: scaled <= plain / 2),
    Claim(9, "mnist", "The classifier is less sure between two classes", "1.12 nats (VAE 0.73), p < 1e-15",
          lambda *results: [*_both("mid_blend")(*results), *compare_entropy(*results).to_dataarray().values],
          "{} nats (VAE {}), t = {}, p = {}", "above the twin's, with t > 0 and p < 0.001",
          lambda scaled, plain, t, p: scaled > plain and t > 0 and p < 0.001),
    _hesitates(XRAYS, "1.79 nats (VAE 0.60)"),
    _hesitates(SHUFFLED, "1.23 nats (VAE 0.56)"),
    Claim(10, "patches", "Bow-tie dependence is weaker in the EA-VAE", "smaller gap",
          _both("gap"), "gap {} (VAE {})", "below the twin's", lambda scaled, plain: scaled < plain, PATCH_MODELS[0]),
    Claim(11, "patches", "Normalisation weights are larger in the EA-VAE", "KS distance 0.598 ± 0.153",
          lambda *results: [*_both("median_weight")(*results), compare_weights(*results)["distance"]],
          "median {} (VAE {}), KS distance {}", "a larger median, and a distance of at least 0.3",
          lambda scaled, plain, distance: scaled > plain and distance >= 0.3, PATCH_MODELS[0]),
    Claim(12, "patches", "The normalisation index falls with contrast and ‖μ‖, in the EA-VAE only", "falls",
          _both("contrast_correlation", "signal_correlation"), "rank correlations {}, {} (VAE {}, {})",
          "both below −0.3, and neither of the twin's",
          lambda a, b, c, d: max(a, b) < -0.3 <= min(c, d), PATCH_MODELS[0]),
]
# fmt: on
