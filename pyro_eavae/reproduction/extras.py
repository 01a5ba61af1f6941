"""Measurements that the paper does not report. They are shown apart from its claims, and not counted."""

from pyro_eavae.reproduction.claims import Claim, of_both
from pyro_eavae.reproduction.image_claims import on_added_contrast, on_corruption
from pyro_eavae.reproduction.patch_claims import on_patches

WITHOUT_SETTINGS = " (the journal version's addition, run without the authors' settings)"

EXTRAS = [
    *(claim._replace(text=claim.text + WITHOUT_SETTINGS) for claim in on_corruption("chestmnist-64")),
    *on_corruption("mnist"),
    *on_added_contrast("cchestmnist"),
    *(
        Claim(
            1,
            study,
            "Noise variance / prior, blank → top tenth",
            of_both("blank", "top_tenth"),
            "{} → {} (VAE {} → {})",
        )
        for study in ("cmnist", "cfashionmnist", "cchestmnist")
    ),
    *(
        on_patches(experiment=experiment, text=text, measure=of_both(name), ours="{} (VAE {})")
        for experiment, name, text in [
            (1, "late_growth", "Growth of the signal mean over the top quarter of contrast"),
            (13, "last_doubling", "Growth of the response as a grating's contrast doubles"),
            (13, "broadening", "Width of orientation tuning, at high contrast / at low"),
            (13, "surround_suppression", "Surround suppression"),
            (13, "cross_suppression", "Cross-orientation suppression"),
            (13, "quenching", "Posterior variance, at a grating's full contrast / on a blank"),
        ]
    ),
]
