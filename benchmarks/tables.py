"""The default models of tables and counts, against scikit-learn's and against each other, on held-out rows.

    python benchmarks/tables.py [density] [missing] [counts] [wide] [--splits 3] [--counts pbmc.csv]

Each split is a seeded shuffle of the rows, cut 70/10/20. scikit-learn gets standardised columns, and we get them raw.
"""

import argparse
import resource
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from sklearn import datasets
from sklearn.decomposition import FactorAnalysis
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import pyro_eavae as ea

MODEL = "lognormal-normal"
HIDDEN_SHARE = 0.2


def tables() -> dict[str, np.ndarray]:
    cancer = datasets.load_breast_cancer().data
    logarithms = np.log(cancer + 1e-3 * (cancer.min(0) == 0))  # six columns hold some zeros
    return {"breast cancer": cancer, "its logarithms": logarithms, "wine": datasets.load_wine().data}


def split(x: np.ndarray, seed: int) -> list[Any]:
    return np.split(x[np.random.default_rng(seed).permutation(len(x))], [len(x) * 7 // 10, len(x) * 8 // 10])


def fit(splits: list[Any], **options: Any) -> ea.Run:
    data = ea.Data(*splits)
    return ea.fit(ea.build(MODEL, data, **options), data, detector=False)


def density(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """log p(x) against factor analysis; and for the first split, the default posterior against HMC."""
    for name, x in tables().items():
        for seed in range(options.splits):
            train, _, test = splits = split(x, seed)
            run = fit(splits)
            mean, sd = train.mean(0), train.std(0)
            log_p = ea.log_likelihood(run.vae, test, 20).mean().item()
            row = {"table": name, "split": seed, "log p(x)": log_p}
            for label, factors in ("units", run.vae.architecture.units), ("latents", run.vae.architecture.latents):
                theirs = FactorAnalysis(factors).fit((train - mean) / sd).score((test - mean) / sd) - np.log(sd).sum()
                row[f"over FA, by {label}"] = log_p - theirs
            if seed == 0:
                audit = ea.audit(run, refine=not run.vae.queries.guide_is_accurate, images=30, nuts_images=0)
                print(name, audit, sep="\n", flush=True)
            yield row


def missing(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A fifth of the values are hidden, in training too. Errors are in each column's sds."""
    for name, x in tables().items():
        for seed in range(options.splits):
            is_hidden = np.random.default_rng([seed, 1]).random(x.shape) < HIDDEN_SHARE
            train, _, test = splits = split(np.where(is_hidden, np.nan, x), seed)
            truth, holes, mean, sd = split(x, seed)[2], np.isnan(test), x.mean(0), x.std(0)
            draws = np.asarray(fit(splits).vae.impute(test, count=200))
            low, high = np.quantile(draws, [0.05, 0.95], axis=0)
            theirs = mean + sd * IterativeImputer(random_state=0).fit((train - mean) / sd).transform((test - mean) / sd)
            row = {"table": name, "split": seed, "90% holds": ((low <= truth) & (truth <= high))[holes].mean()}
            for label, guess in ("error", draws.mean(0)), ("IterativeImputer's", theirs):
                row[label] = np.sqrt(np.square((guess - truth) / sd)[holes].mean())
            yield row


def counts(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    x = pd.read_csv(options.counts, index_col=0).select_dtypes("number").to_numpy()
    for seed in range(options.splits):
        _, _, test = splits = split(x, seed)
        for likelihood in ("poisson", "negative-binomial"):
            vae = fit(splits, likelihood=likelihood, latents=11).vae
            correlation = np.corrcoef(vae.posterior(test).s_mean.log(), np.log(test.sum(1)))[0, 1]
            log_p = ea.log_likelihood(vae, test, 10).mean().item()
            yield {"likelihood": likelihood, "split": seed, "log p(x)": log_p, "log s against log total": correlation}


def wide(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Run this alone, since the peak of memory is the process's."""
    random = np.random.default_rng(0)
    for rows in options.rows:
        matrix = scipy.sparse.random_array((rows, 20_000), density=0.02, format="csr", dtype="f4", rng=random)
        matrix.data = np.ceil(3 * matrix.data)
        started = time.process_time()
        data = ea.load_data(matrix)
        ea.fit(ea.build(MODEL, data, likelihood=options.likelihood), data, steps=options.steps, detector=False)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        yield {"rows": rows, "CPU seconds": time.process_time() - started, "peak GB": peak}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["density", "missing"])
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--counts", help="a CSV file of counts, whose first column names the rows")
    parser.add_argument("--rows", type=int, nargs="+", default=[25_000, 50_000], help="of the wide table")
    parser.add_argument("--steps", type=int, default=200, help="on the wide table")
    parser.add_argument("--likelihood", help="of the wide table")
    options = parser.parse_args()
    torch.manual_seed(0)
    for part in options.parts:
        measure = {"density": density, "missing": missing, "counts": counts, "wide": wide}[part]
        for row in measure(options):
            print(pd.DataFrame([row]).round(3).to_string(index=False), flush=True)
