"""A table of visits and one of counts, for the tests of tables and of CSV files."""

import numpy as np
import pandas as pd
import torch

import pyro_eavae as ea
from pyro_eavae.data.dataset import SPLITS

RANDOM, ROWS = np.random.default_rng(0), np.arange(200)
MEASURED = ["height", "weight", "pulse", "steps"]
TABLE = pd.DataFrame(
    {
        "height": RANDOM.normal(1.7, 0.1, 200).round(3),
        "weight": RANDOM.normal(70, 10, 200).round(2),
        "site": RANDOM.choice(["north", "south", "west"], 200),
        "pulse": RANDOM.poisson(70, 200),
        "steps": RANDOM.poisson(5000, 200),
        "age": RANDOM.integers(20, 80, 200),
        "patient": [f"p{row % 40}" for row in ROWS],
        "outcome": RANDOM.choice(["well", "ill"], 200),
    },
    index=[f"visit {row}" for row in ROWS],
)
ROLES = {"covariates": ["site", "age"], "group_by": "patient", "labels": "outcome"}
COUNTS = RANDOM.poisson(1, (200, 30))


def joined(data):
    return torch.cat([getattr(data, split)[:] for split in SPLITS])


def sizes(data):
    return [len(getattr(data, split)) for split in SPLITS]


def same(first, second):
    return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def train(data, vae=None, **options):
    vae = vae or ea.build("lognormal-normal", data, latents=3, hidden=(8,))
    return ea.fit(vae, data, steps=3, device="cpu", tuned=False, **options)
