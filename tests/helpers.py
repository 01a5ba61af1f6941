import math
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import scipy.ndimage
import skimage.data
import torch
from sklearn.datasets import load_digits

import pyro_eavae as ea

REPOSITORY = Path(__file__).resolve().parents[1]
COMMAND = [sys.executable, str(REPOSITORY / "cli.py")]
TINY = ["--model", "gamma-laplace", "--size", "6", "--patch-count", "1000", "--batch-size", "32", "--device", "cpu"]
SCALES, LATENTS = ("gamma", "lognormal", "softlaplace", "vae"), ("laplace", "normal")


def run_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def digits(size, classes):
    """scikit-learn's 8×8 digits, enlarged."""
    images, labels = load_digits(n_class=classes, return_X_y=True)
    enlarged = scipy.ndimage.zoom(images.reshape(-1, 8, 8) * 255 / 16, (1, size / 8, size / 8), order=1)
    return enlarged.round().astype("u1"), labels.astype("u1")


def write_idx_set(folder, images, labels):
    folder.mkdir(parents=True)
    for prefix, rows in (("train", slice(400)), ("t10k", slice(400, 500))):
        for name, array in (("images-idx3", images[rows]), ("labels-idx1", labels[rows])):
            header = struct.pack(f">{array.ndim + 1}i", 0x800 + array.ndim, *array.shape)
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())


def write_scenes(folder, count):
    folder.mkdir()
    for number, photo in enumerate([skimage.data.camera(), skimage.data.grass()][:count]):
        (np.tile(photo, (2, 3)).astype("u2") * 16 + 100).astype(">u2").tofile(folder / f"imk{number:05}.iml")


def random_data(shape=(1, 6, 6), count=40):
    generator = torch.Generator().manual_seed(0)
    sizes = count, count // 2 + 1, count - count // 2
    return ea.Data(*(torch.rand(size, *shape, generator=generator) for size in sizes))


def linear_model(name="vae-normal", units=3, sigma=0.5, orthogonal=True, **options):
    """A linear model of 3×3 images with known weights, and images drawn from it."""
    torch.manual_seed(0)
    weight = torch.linalg.qr(torch.randn(9, units))[0] * torch.linspace(0.6, 1.5, units)
    weight = weight if orthogonal else weight + 0.7 * weight[:, :1]
    splits = (torch.randn(count, units) @ weight.T + sigma * torch.randn(count, 9) for count in (2000, 500, 500))
    data = ea.Data(*(x.reshape(-1, 1, 3, 3) for x in splits))
    latents = units + (not name.startswith("vae"))
    vae = ea.build(name, data, network="dense", latents=latents, sigma=sigma, **options)
    vae.decoder.load_state_dict({"weight": weight, "bias": torch.zeros(9)})
    return vae, data


def gaussian_truth(vae, x, s=1.0):
    """The exact posterior mean and covariance of z, and log p(x), given s."""
    weight, noise = s * vae.decoder.weight.detach().double(), float(vae.likelihood.sigma) ** 2
    pixels = x.flatten(1).double() - s * vae.decoder.bias.detach()
    covariance = torch.linalg.inv(torch.eye(weight.shape[1]) + weight.T @ weight / noise)
    marginal = weight @ weight.T + noise * torch.eye(len(weight))
    distance = (pixels @ torch.linalg.inv(marginal) * pixels).sum(1)
    evidence = -(distance + torch.logdet(2 * math.pi * marginal)) / 2
    return pixels @ weight @ covariance / noise, covariance, evidence


def scale_mixture_truth(vae, x):
    """By quadrature over log s: the means and sds of (z, log s), and log p(x)."""
    grid = torch.linspace(-8, 5, 521, dtype=torch.float64)
    means, covariances, evidences = map(torch.stack, zip(*(gaussian_truth(vae, x, s) for s in grid.exp())))
    joint = evidences + (vae.scale_prior.log_prob(grid.exp()) + grid)[:, None]
    means = torch.cat([means, grid[:, None, None].expand(-1, len(x), 1)], -1)
    variances = torch.nn.functional.pad(covariances.diagonal(dim1=1, dim2=2), (0, 1))[:, None]
    weights = joint.softmax(0)[..., None]
    mean = (weights * means).sum(0)
    sd = (weights * (variances + (means - mean) ** 2)).sum(0).sqrt()
    return mean, sd, joint.logsumexp(0) + (grid[1] - grid[0]).log()


def same_weights(first, second):
    return all(a.equal(b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True))
