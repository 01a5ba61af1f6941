"""Pictures with known statistics, and quick runs on them."""

import numpy as np
import scipy.ndimage
import torch
from PIL import Image

import pyro_eavae as ea


def textures(count, side, seed):
    """Broad shapes of any contrast, under a grain that is always the same."""
    rng = np.random.default_rng(seed)
    shapes = scipy.ndimage.gaussian_filter(rng.normal(size=(count, side, side)), 2, axes=(1, 2), mode="wrap")
    pixels = 128 + rng.uniform(80, 240, (count, 1, 1)) * shapes + rng.normal(0, 2, shapes.shape)
    return pixels.clip(0, 255).round().astype("u1")


def crops(photo, count, side, seed):
    corners = np.random.default_rng(seed).integers(np.subtract(photo.shape, side), size=(count, 2))
    return np.stack([photo[top : top + side, left : left + side] for top, left in corners])


def save_each(pictures, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def as_tensor(pixels):
    return torch.tensor(pixels / 255, dtype=torch.float32)[:, None]


def fit_images(data, **options):
    vae = ea.build("lognormal-normal", data, hidden=(4, 4, 4), latents=4)
    return ea.fit(vae, data, steps=20, device="cpu", **options)


def fit_patches(folder, size=5, **options):
    data = ea.load_data(folder, patches=True, size=size, patch_count=2000)
    return ea.fit(ea.build("gamma-laplace", data), data, steps=30, batch_size=64, device="cpu", **options)


def flagged(run, inputs, rate=0.05):
    return ea.score(run, inputs, rate)["flagged"].mean()


def auroc(normal, unusual):
    return ea.outlier_metrics(normal, unusual)["auroc"]
