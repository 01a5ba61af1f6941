"""The picture that the tests of `restore` share, and how they judge a result."""

import numpy as np
import skimage.data

CLEAN = skimage.data.camera()[80:240, 160:320].astype(float)
SIGMA = 20
NOISY = np.random.default_rng(1).normal(CLEAN, SIGMA)
Z_90 = 1.645


def error(estimate, clean=CLEAN):
    return np.sqrt(np.mean((estimate - clean) ** 2))


def covered(result, clean=CLEAN):
    return np.abs(result.mean - clean) <= Z_90 * result.std


def as_bytes(values):
    return values.clip(0, 255).round().astype("u1")
