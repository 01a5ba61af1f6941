"""The speed of the refined posterior, and how much of the model's posterior its 90% intervals hold.

    python benchmarks/refine.py runs/chest runs/hand

With --speed-only it times the default posterior. It then uses only `load` and `posterior`, so it also runs
against an earlier release.
"""

import argparse
import time

import torch
from torch import Tensor

import pyro_eavae as ea

CHAINS, DRAWS = 2, 70  # of HMC. Coverage is an average over all latents and images, so few are enough


def hmc_draws(vae: ea.EAVAE, x: Tensor) -> dict[str, Tensor]:
    from pyro_eavae.infer.fullrank import preconditioned
    from pyro_eavae.infer.log_density import LogDensity
    from pyro_eavae.infer.mcmc import sample_hmc
    from pyro_eavae.infer.traces import VectorisedProgram

    density = LogDensity(VectorisedProgram(vae, vae.queries.observations(x)))
    return sample_hmc(preconditioned(density), CHAINS, DRAWS)[0]


def coverage(claimed: Tensor, truth: Tensor) -> float:
    low, high = claimed.quantile(torch.tensor([0.05, 0.95]), dim=0)
    return float(((low <= truth) & (truth <= high)).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--speed-only", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for folder in arguments.runs:
        run = ea.load(folder, "cpu")
        test = run.load_data().test
        x = test[torch.linspace(0, len(test) - 1, arguments.images).long()]
        refine = None if arguments.speed_only else True
        run.vae.posterior(x[:1], refine=True)  # the first call pays for imports
        start = time.process_time()
        refined = run.vae.posterior(x, refine=refine)
        print(f"{folder}: {len(x) / (time.process_time() - start):.1f} images per CPU second")
        if arguments.speed_only:
            continue
        truth = hmc_draws(run.vae, x)
        for name, q in (("guide", run.vae.posterior(x, refine=False)), ("refined", refined)):
            shares = (f"{site} {coverage(draws, truth[site]):.3f}" for site, draws in q.sample(1000).items())
            print(f"  coverage, {name}: {', '.join(shares)}")


if __name__ == "__main__":
    main()
