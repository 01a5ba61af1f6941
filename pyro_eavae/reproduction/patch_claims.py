"""The paper's claims about models of natural patches."""

from functools import partial

from pyro_eavae.reproduction import claims, rules
from pyro_eavae.reproduction.claims import Claim, of_both, of_the_eavae, of_the_twin
from pyro_eavae.reproduction.studies import PATCH_MODELS

MAIN_MODEL = PATCH_MODELS[0]
on_patches = partial(Claim, study="patches", model=MAIN_MODEL)


def _of_each_scale(model: str) -> list[Claim]:
    """Fig. 1 shows the main model, and Fig. S3 the other two."""
    is_main = model == MAIN_MODEL
    return [
        on_patches(
            experiment=1,
            model=model,
            text="Signal mean and signal variance rise with contrast",
            place="Fig. 1c,d" if is_main else "Fig. S3c",
            measure=of_both("mean_growth", "variance_growth"),
            ours="×{}, ×{} (VAE ×{}, ×{})",
            rule=rules.signal_grows,
        ),
        on_patches(
            experiment=1,
            model=model,
            text="Noise variance starts at the prior's and falls with contrast",
            place="Fig. 1d" if is_main else "Fig. S3c",
            paper="1.09 → 0.12" if model == "gamma-laplace" else claims.ONLY_PLOTTED,
            measure=of_the_eavae("blank", "top_tenth"),
            ours="{} → {}",
            rule=rules.noise_variance_falls,
        ),
        on_patches(
            experiment=2,
            model=model,
            text="Filters are localised and oriented in both models",
            place="Fig. 1g, S2b" if is_main else "Fig. S3b",
            measure=of_both("localisation", "orientation"),
            ours="{}, {} (VAE {}, {})",
            rule=rules.filters_are_edges,
        ),
        on_patches(
            experiment=3,
            model=model,
            text="s rises with contrast",
            place="Fig. 1h" if is_main else "Fig. S3d",
            measure=of_the_eavae("rank_correlation", "growth"),
            ours="ρ {}, ×{}",
            rule=rules.scale_follows_contrast,
        ),
    ]


PATCH_CLAIMS: list[Claim] = [
    *(claim for model in PATCH_MODELS for claim in _of_each_scale(model)),
    on_patches(
        experiment=1,
        text="The VAE's noise variance neither starts at the prior's nor falls",
        place="Fig. 1c",
        paper="0.17 → 0.24",
        measure=of_the_twin("blank", "top_tenth"),
        ours="{} → {}",
        rule=rules.plain_noise_variance_stays,
    ),
    on_patches(
        experiment=2,
        text="Both models reconstruct about equally well",
        place="Fig. 1f, S2a",
        measure=of_both("explained"),
        ours="{} of the variance (VAE {})",
        rule=rules.both_reconstruct,
    ),
    on_patches(
        experiment=2,
        text="Most units are informative, and the rest are not",
        place="Results, “Latent representations”",
        paper="0.61 (VAE 0.64)",
        measure=claims.informative_shares,
        ours="{} (VAE {})",
        rule=rules.some_units_are_informative,
    ),
    on_patches(
        experiment=3,
        text="s is near 0 below the noise level",
        place="Fig. 1h",
        measure=of_the_eavae("s_below_noise", "s_above_noise"),
        ours="{} below σ, {} above",
        rule=rules.scale_vanishes_in_noise,
    ),
    *(
        on_patches(
            experiment=7,
            model="gamma-laplace",
            text=f"The {whose} two modes of width become one on other domains",
            place="Fig. S5e",
            measure=measure,
            ours="second mode {} standard errors, elsewhere at most {}",
            rule=rules.two_modes_become_one,
        )
        for whose, measure in [("EA-VAE's", claims.modes_of_the_eavae), ("VAE's", claims.modes_of_the_twin)]
    ),
    on_patches(
        experiment=10,
        text="Bow-tie dependence is weaker in the EA-VAE",
        place="Fig. 5b",
        measure=of_both("gap"),
        ours="gap {} (VAE {})",
        rule=rules.bow_ties_are_weaker,
    ),
    on_patches(
        experiment=11,
        text="Normalisation weights are larger in the EA-VAE",
        place="Fig. 5c",
        paper="KS distance 0.598 ± 0.153",
        measure=claims.weights_and_their_distance,
        ours="median {} (VAE {}), KS distance {}",
        rule=rules.normalisation_is_stronger,
    ),
    *(
        on_patches(
            experiment=12,
            text=f"The normalisation index falls with {label}, in the EA-VAE only",
            place=place,
            measure=of_both(f"at_low_{name}", f"at_high_{name}", f"{name}_correlation"),
            ours="{} → {}, ρ {} (VAE {} → {}, ρ {})",
            rule=rules.normalisation_index_falls,
        )
        for name, label, place in [("signal", "‖μ‖", "Fig. 5e"), ("contrast", "contrast", "Fig. 5f")]
    ),
]
