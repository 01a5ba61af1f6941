"""What each section of a report asks, and what its terms mean, by the section's name."""

WIDTH = "Width is the mean posterior sd of z."
REPLICATE = "A replicate is a set of images that the model drew, as many as there are real ones."

QUESTIONS = {
    "first-look": (
        "What does the model believe about an image that says nothing?",
        "Each row has an image, and then what draws from its posterior of z look like at full contrast. A clear image "
        "should give much the same draw each time, and a blank one anything at all. A model whose draws for the blank "
        "image stay faint has failed: it takes seeing nothing for evidence.",
    ),
    "contrast": (
        "Does the posterior start at the prior, and narrow as the image gets clearer?",
        "Contrast is an image's pixel sd, and μ is the posterior mean of z. Noise variance is the posterior variance "
        "of z. It should fall from the prior's, and a curve that is far below the prior at zero is a failure. If no "
        "test image is faint, the first figure fades them. Signal mean is the length of μ, and signal variance is how "
        "much μ varies between images of one contrast.",
    ),
    "filters": (
        "What has each unit of z learned to see?",
        "A decoder column is what a unit adds to an image, and a receptive field is the mean of the images, weighted "
        "by its response. A unit is informative if reconstructions change without it. Localisation is the share of a "
        "column's energy in its strongest tenth of pixels. Orientation is 0 for a dot, and 1 for stripes.",
    ),
    "scale": (
        "Does the scale s follow the image's contrast?",
        "Each point is one test image. The HDI is the shortest interval that holds 90% of its posterior. Where "
        "contrast varies widely, an s that does not rise with it is a failure. Where it hardly varies, as in digits, "
        "s is free to follow something else.",
    ),
    "average": (
        "Is the model unsure about the average of all images, which is like none of them?",
        f"{WIDTH} The model fails if many test images are wider than the average image.",
    ),
    "morphing": (
        "Is the model least sure halfway through a blend of two classes?",
        f"{WIDTH} A curve without a peak is a failure.",
    ),
    "corruption": (
        "Does the model grow less sure as an image is blurred, or drowned in noise?",
        f"{WIDTH} A flat or falling curve of width is a failure.",
    ),
    "domains": (
        "Is the model less sure about kinds of image that it has never seen?",
        f"{WIDTH} AUROC is the chance that a foreign image is wider than a test image, so 0.5 or less is a failure.",
    ),
    "latent-maps": (
        "Does contrast live in s alone, or all over the latent space?",
        "Each map shows the pixel sd of the images that are decoded on one plane.",
    ),
    "classifier": (
        "Does the model's uncertainty reach a classifier that sees draws of z?",
        "Entropy is 0 for a sure prediction, and the logarithm of the number of classes for a pure guess.",
    ),
    "bow-ties": (
        "Are the units more independent than plain filter responses are?",
        "In natural images, a filter's response spreads more when another's is large, so their histogram looks like a "
        "bow tie. The gap measures that, and is 0 for independent units.",
    ),
    "normalisation": (
        "Do the units act as if each were divided by the activity of the others?",
        "That is divisive normalisation. A weight says how much one unit's response divides another's.",
    ),
    "suppression": (
        "Are responses held back more when the image is stronger?",
        "The normalisation index is the slope of the posterior means on the plain filter responses, in one image.",
    ),
    "gratings": (
        "Do the units answer striped patterns as neurons of the visual cortex do?",
        "A grating is a patch of stripes. Tuning is a unit's response at each angle of them. Suppression is the share "
        "of its response that it loses to stripes around it, or across it.",
    ),
    "training": (
        "Did training settle, and how well does the model fit new images?",
        "The loss is the −ELBO, an upper bound on −log p(x), so lower is better. A KL says how far the posterior is "
        "from the prior, and β is its weight in the loss.",
    ),
    "prior": ("Does the model, left to itself, draw images like the real ones?", REPLICATE),
    "posterior": ("Having seen a real image, can the model draw one like it?", REPLICATE),
    "ranking": ("Which model makes new real images most probable?", "log p(x) is in nats, and higher is better."),
    "coverage": (
        "Are the error bars the right size?",
        "Coverage is how much of the true posterior, as a sampler finds it, lies inside the claimed interval.",
    ),
    "convergence": (
        "Did the sampler find the true posterior?",
        "R-hat is near 1 when separate chains agree, and the effective sample size counts their independent draws.",
    ),
    "calibration": (
        "On images that the model drew itself, is the truth where the guide expects it?",
        "The rank is the share of the guide's draws that lie below the latents that made the image.",
    ),
    "evidence": (
        "How much of log p(x) does the guide lose?",
        "The ELBO is the lower bound on log p(x) that training raises. k̂ measures the tail of the importance weights.",
    ),
    "checks": ("Was it only noise that was removed?", "Each check is a ratio or a count, for one picture."),
}
