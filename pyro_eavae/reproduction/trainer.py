"""Train a study's models, and their controls: the same models, stopped after their first step."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xarray as xr

from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import pick_device, seeded
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.outputs import CHECKPOINT
from pyro_eavae.reproduction.studies import Study, twin
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.run import Run
from pyro_eavae.training.assemble import build
from pyro_eavae.training.loop import first_checkpoint, train
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.step import Step
from pyro_eavae.workflow.analyze import make_probe
from pyro_eavae.workflow.experiments import EXPERIMENTS
from pyro_eavae.workflow.fitting import fit

log = logging.getLogger(__name__)
TIMED_STEPS = 5


@dataclass
class Trainer:
    """`steps` is None for the preset's own number. The controls have the first of the `seeds`."""

    study: Study
    data: Data
    out: Path
    preset: str
    seeds: list[int]
    device: str
    steps: int | None
    stand_ins: dict[str, str]
    _probes: dict[str, Probe] = field(default_factory=dict)
    _controls: dict[tuple[str, int], xr.Dataset] = field(default_factory=dict)

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """The options that build each model, by its label."""
        scaled = {model: {"model": model} for model in self.study.models}
        return scaled | dict(twin(model, self.preset) for model in self.study.models)

    def runs(self, seed: int) -> dict[str, Run]:
        """Finished runs are reused, and unfinished ones resumed."""
        runs = {}
        for label in self.models:
            log.info("%s: %s, seed %d.", self.study.name, label, seed)
            vae, out = self._build(label, seed), self._folder(label, seed).path
            runs[label] = fit(
                vae, self.data, out=out, resume=True, device=self.device, seed=seed, steps=self.steps, fading=0
            )
        return runs

    def control(self, label: str, number: int) -> xr.Dataset:
        """An experiment's result on a model that has learned nothing. It is empty if there is nothing to measure."""
        if (label, number) not in self._controls:
            if label not in self._probes:
                self._probes[label] = make_probe(self._after_one_step(label), self.data, self.stand_ins)
            probe, experiment = self._probes[label], EXPERIMENTS[number - 1]
            log.info("%s: the control of %s, experiment %d (%s).", self.study.name, label, number, experiment.name)
            self._controls[label, number] = xr.Dataset() if experiment.unmet(probe) else experiment.compute(probe)
        return self._controls[label, number]

    def seconds_left(self) -> float:
        """Of training, from the time that a few uncompiled steps of the first model take here."""
        folders = [self._folder(label, seed) for label in self.models for seed in self.seeds]
        unfinished = [folder for folder in folders if not folder.is_finished()]
        if not unfinished:
            return 0.0
        vae = self._build(self.study.models[0], self.seeds[0]).to(pick_device(self.device))
        plan = make_plan(vae, self.data, steps=self.steps, fading=0)
        done = sum(folder.read_checkpoint().step for folder in unfinished if folder.has(CHECKPOINT))
        x = self.data.train[: plan.batch_size].to(vae.device)
        step, factors = Step(vae, plan, x, compiled=False), x.new_tensor([*plan.final_betas, 1 / len(x), 0])
        times = []
        with seeded(0):
            for _ in range(TIMED_STEPS):
                started = time.perf_counter()
                step(x, factors, plan.rate(1)).item()
                times.append(time.perf_counter() - started)
        return float(torch.tensor(times).median()) * max(len(unfinished) * plan.steps - done, 0)

    def _after_one_step(self, label: str) -> EAVAE:
        """What `--steps 1` gives, with any warm start: so a dry run of one step can confirm no claim."""
        vae = self._build(label, self.seeds[0]).to(pick_device(self.device))
        plan = make_plan(vae, self.data, steps=1, seed=self.seeds[0], fading=0)
        train(vae, self.data, plan, first_checkpoint(vae, self.data, plan), save=lambda _: None)
        return vae

    def _build(self, label: str, seed: int) -> EAVAE:
        options = self.models[label] | self.study.options
        return build(data=self.data, preset=self.preset, seed=seed, reads_contrast=False, **options)

    def _folder(self, label: str, seed: int) -> RunFolder:
        return RunFolder(self.out / "runs" / self.preset / self.study.name / f"{label}-seed{seed}")
