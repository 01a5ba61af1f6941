"""Which runs can be set side by side."""

from pyro_eavae.runs.run import Run


def are_comparable(first: Run, second: Run) -> bool:
    """Whether their log p(x) are of the same kind, and of the same test images."""
    if first.vae.pixels.measure != second.vae.pixels.measure:
        return False
    a, b = first.load_data().test, second.load_data().test
    return a.shape == b.shape and a[:256].allclose(b[:256], atol=1e-3)


def find_twins(runs: dict[str, Run]) -> tuple[str, str] | None:
    """The labels of the first EA-VAE and plain VAE that can be compared."""
    scaled = [label for label, run in runs.items() if run.vae.scale.count]
    plain = [label for label in runs if label not in scaled]
    return next(((a, b) for a in scaled for b in plain if are_comparable(runs[a], runs[b])), None)
