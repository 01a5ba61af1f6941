"""The paper's claims about models of digits, clothes and x-rays."""

from pyro_eavae.analysis.domains import SHUFFLED
from pyro_eavae.data.foreign import NATURAL, XRAYS
from pyro_eavae.reproduction import claims, rules
from pyro_eavae.reproduction.claims import Claim, of_both, of_the_eavae


def on_added_contrast(study: str) -> list[Claim]:
    return [
        Claim(
            experiment=1,
            study=study,
            text="The signal mean saturates in the EA-VAE only",
            place="Fig. 3a",
            measure=of_both("late_growth"),
            ours="×{} over the top quarter of contrast (VAE ×{})",
            rule=rules.signal_mean_saturates,
        ),
        Claim(
            experiment=3,
            study=study,
            text="s rises with contrast",
            place="Fig. 3b",
            measure=of_the_eavae("rank_correlation", "growth"),
            ours="ρ {}, ×{}",
            rule=rules.scale_follows_contrast,
        ),
    ]


def on_corruption(study: str) -> list[Claim]:
    return [
        Claim(
            experiment=6,
            study=study,
            text=f"Width rises under {kind}, and the VAE's stays flat",
            place="Fig. 2c",
            measure=of_both(f"{kind}_ratio"),
            ours="×{} (VAE ×{})",
            rule=rules.corruption_widens,
        )
        for kind in ("blur", "noise")
    ]


def _widens(study: str, domain: str, place: str) -> Claim:
    return Claim(
        experiment=7,
        study=study,
        text=f"The posterior is wide on another domain: {domain}",
        place=place,
        measure=of_both("relative_width", "auroc", domain=domain),
        ours="{} of the prior's, AUROC {} (VAE {}, {})",
        rule=rules.other_domain_widens,
    )


IMAGE_CLAIMS: list[Claim] = [
    *on_added_contrast("cmnist"),
    *on_added_contrast("cfashionmnist"),
    Claim(
        experiment=4,
        study="mnist",
        text="Few test images are wider than the average image",
        place="Fig. 2a",
        paper="0.0001 (VAE 0.49)",
        measure=of_both("share_wider"),
        ours="{} (VAE {})",
        rule=rules.average_digit_stands_out,
    ),
    Claim(
        experiment=4,
        study="mnist",
        text="The average image is twice as wide as in the VAE",
        place="Fig. 2a",
        paper="0.36 (VAE 0.17)",
        measure=of_both("average_width"),
        ours="{} (VAE {})",
        rule=rules.average_digit_is_wider_than_the_twins,
    ),
    Claim(
        experiment=4,
        study="chestmnist",
        text="Fewer test images are wider than the average image",
        place="Fig. 2a",
        paper="0.12 (VAE 0.33)",
        measure=of_both("share_wider"),
        ours="{} (VAE {})",
        rule=rules.average_xray_stands_out,
    ),
    Claim(
        experiment=5,
        study="mnist",
        text="Width peaks between two classes",
        place="Fig. 2b, S4",
        paper="44 of 45 (42 within ½ ± ¼)",
        measure=of_the_eavae("peaks", "pairs", "central_peaks"),
        ours="{} of {} ({})",
        rule=rules.width_peaks_between_classes,
    ),
    Claim(
        experiment=5,
        study="mnist",
        text="The VAE's width seldom peaks between two classes",
        place="Fig. 2b, S4",
        paper="14 of 45",
        measure=claims.peaks_of_the_twin,
        ours="{} of {} (EA-VAE {})",
        rule=rules.plain_width_seldom_peaks,
    ),
    *on_corruption("chestmnist"),
    *(_widens("mnist", domain, "Fig. 2d") for domain in (SHUFFLED, "fashionmnist", XRAYS, NATURAL)),
    Claim(
        experiment=7,
        study="mnist",
        text="s is lower on other domains",
        place="Fig. 2d",
        measure=claims.foreign_and_own_scale,
        ours="at most {}, against {} on digits",
        rule=rules.other_domains_lower_the_scale,
    ),
    Claim(
        experiment=7,
        study="mnist",
        text="Other domains are reconstructed as blurs, where the VAE draws digits",
        place="Fig. 2d",
        measure=claims.closest_sharpness,
        ours="sharpness {} (VAE {})",
        rule=rules.other_domains_are_drawn_blurred,
    ),
    _widens("chestmnist", NATURAL, "Fig. S5d"),
    *(
        Claim(
            experiment=7,
            study="chestmnist",
            text=f"Neither model's width nears the prior's on {domain}",
            place="Methods, “Out of distribution experiments”; Fig. S5d",
            measure=of_both("relative_width", domain=domain),
            ours="{} of the prior's (VAE {})",
            rule=rules.width_stays_far_from_the_prior,
        )
        for domain in ("mnist", "fashionmnist")
    ),
    Claim(
        experiment=8,
        study="cmnist-3d",
        text="At fixed s contrast is even; in the VAE it varies on every plane",
        place="Fig. 3c",
        measure=of_both("evenest"),
        ours="sd / mean {} (VAE's evenest plane {})",
        rule=rules.contrast_is_even_at_fixed_scale,
    ),
    Claim(
        experiment=9,
        study="mnist",
        text="The classifier is less sure between two classes",
        place="Fig. 4a, S6",
        paper="1.12 nats (VAE 0.73), p < 1e-15",
        measure=claims.entropies_and_their_test,
        ours="{} (VAE {}), t = {}, p ≤ {}",
        rule=rules.classifier_hesitates_between_classes,
    ),
    *(
        Claim(
            experiment=9,
            study="mnist",
            text=f"The classifier is less sure on another domain: {domain}",
            place="Fig. 4b",
            paper=paper,
            measure=of_both("domain_entropy", domain=domain),
            ours="{} (VAE {})",
            rule=rule,
        )
        for domain, paper, rule in [
            (XRAYS, "1.79 nats (VAE 0.60)", rules.classifier_hesitates_on_xrays),
            (SHUFFLED, "1.23 nats (VAE 0.56)", rules.classifier_hesitates_on_shuffled_digits),
        ]
    ),
]
