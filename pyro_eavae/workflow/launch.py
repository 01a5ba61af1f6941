"""From names and flags to a trained run: what `svi` and `reproduce` do before they report."""

from itertools import count
from pathlib import Path
from typing import Any

from pyro_eavae.data.dataset import Source
from pyro_eavae.data.images import spread
from pyro_eavae.data.sources import describe_source, gives_patches, load_source, reload_source, relocated
from pyro_eavae.errors import UsageError
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.priors import PriorSpec, split_name
from pyro_eavae.outputs import CHECKPOINT, MANIFEST, WEIGHTS
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.recreate import recreate
from pyro_eavae.runs.run import Run, load
from pyro_eavae.settings import given
from pyro_eavae.training import workers
from pyro_eavae.training.assemble import SAMPLED_IMAGES, build
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.presets import PATCH_OPTIONS
from pyro_eavae.workflow.continuing import past_of, recorded_past
from pyro_eavae.workflow.fitting import check_free, fit

RUNS = Path("runs")
OF_THE_SCALE = ("scale_prior", "scale_guide", "scales", "beta_s")


def start_run(out: Path, device: str, *, resume: bool = False, overwrite: bool = False, **flags: Any) -> Run:
    """Train a run from `model`, `data`, `root` and any option of `load_data`, `build` or `fit`."""
    data_options, model_options, plan = _sort(flags)
    if "model" not in model_options:
        raise UsageError(f"There is no run to resume in {out}. Give --model." if resume else "Give --model.")
    split_name(model_options["model"])
    workers.by_leader(lambda: check_free(RunFolder(out), resume, overwrite))
    data = load_source(source_for(model_options.get("preset", "quick"), **data_options))
    if plan.get("fading") == 0:
        model_options["reads_contrast"] = False
    vae = build(data=data, seed=plan.get("seed", 0), **model_options)
    return fit(vae, data, out=out, device=device, resume=resume, overwrite=overwrite, **plan)


def resume_run(out: Path, device: str, **flags: Any) -> Run:
    """Go on with the settings that the folder holds. Any that are given again must agree with them."""
    folder = RunFolder(out).in_training()
    if not workers.by_leader(lambda: folder.has(MANIFEST)):
        return start_run(out, device, resume=True, **flags)
    saved = folder.read_manifest()
    if saved.data.source is None:
        raise UsageError("This run was trained on tensors. Resume it in Python, with fit(..., resume=True).")
    data_options, model_options, plan = _sort(flags)
    root = data_options.pop("root", None)
    source = describe_source(**dict(relocated(saved.data.source, root)) | data_options)
    source = source.model_copy(update={"root": saved.data.source.root})
    asked = {
        "architecture": _architecture_with(saved.architecture, model_options),
        "data": saved.data.model_copy(update={"source": source}),
    }
    saved.require_same(saved.model_copy(update=asked), out)
    has_started = has_weights(out)
    data = reload_source(source, root, recorded_past(folder))
    plan = dict(saved.plan) | ({"steps": None} if "epochs" in plan else {}) | plan
    vae = recreate(saved)
    if not has_started:
        sample = spread(data.train, SAMPLED_IMAGES)
        vae.pixels.adapt(sample)
        vae.encoder.adapt(sample)
    return fit(vae, data, out=out, device=device, resume=True, **plan)


def continue_run(init: Path, out: Path, device: str, *, resume: bool, overwrite: bool, **flags: Any) -> Run:
    """Train on from a finished run, on its own data or on other data, with its preparation and its final βs."""
    if out.resolve() == init.resolve():
        raise UsageError("--init goes on into a new folder. Give another --out.")
    if RunFolder(init).read_manifest().checks is None:
        raise UsageError(f"{init} is unfinished. Finish it first, with `svi --resume --out {init}`.")
    first = load(init)
    data_options, model_options, plan = _sort(flags)
    saved = first.settings
    asked = saved.model_copy(update={"architecture": _architecture_with(saved.architecture, model_options)})
    if others := saved.differences(asked):
        raise UsageError(f"--init keeps the model of {init}, whose {'; '.join(others[:3])}.")
    workers.by_leader(lambda: check_free(RunFolder(out), resume, overwrite))
    past = past_of(first.vae, data_options.get("root"))
    data = load_source(_source_to_go_on_with(first, data_options), past)
    if data.preparation.kind != first.preparation.kind:
        raise UsageError(f"{init} was trained on {first.preparation.kind}, and this data is {data.preparation.kind}.")
    beta_z, beta_s = saved.plan.final_betas
    plan = {"beta_z": beta_z, "beta_s": beta_s, "warm_start": False} | plan
    return fit(first.vae, data, out=out, device=device, resume=resume, overwrite=overwrite, **plan)


def train_twin(out: Path, device: str, *, resume: bool, overwrite: bool, **flags: Any) -> Run:
    """Beside the run in `out`: the plain VAE of the same flags, but for those about the scale."""
    model = flags["model"]
    flags = {name: value for name, value in flags.items() if name not in OF_THE_SCALE}
    flags |= {"model": f"vae-{split_name(model)[1]}", "twin_of": model}
    flags["learn_prior"] = "z" if flags.get("learn_prior") in ("z", "both") else None
    return start_run(_twin_folder(out), device, resume=resume, overwrite=overwrite, **flags)


def check_twin_folder(out: Path, resume: bool, overwrite: bool) -> None:
    workers.by_leader(lambda: check_free(RunFolder(_twin_folder(out)), resume, overwrite))


def _twin_folder(out: Path) -> Path:
    named = out if out.name not in ("", "..") else out.resolve()
    return named.with_name(f"{named.name}-twin")


def has_weights(out: Path) -> bool:
    return any(map(RunFolder(out).in_training().has, (CHECKPOINT, WEIGHTS)))


def _source_to_go_on_with(first: Run, options: dict[str, Any]) -> Source:
    """New data is cut to the model's size and channels, and scaled as its first data was."""
    source = first.settings.data.source
    if "name" not in options:
        if source is None:
            raise UsageError(f"{first.path} was trained on tensors, which it cannot load again. Give --data.")
        moved = relocated(source, options.pop("root", None))
        return describe_source(**dict(moved) | options)
    channels, _, size = first.vae.architecture.shape
    usual: dict[str, Any] = {"size": size, "colour": {1: False, 3: True}.get(channels)}
    if source:
        usual |= {"intensity_range": source.intensity_range, "out_of_range": source.out_of_range}
    if first.preparation.kind == "patches":
        usual["patches"] = not gives_patches(describe_source(options["name"], options.get("root")))
    return describe_source(**usual | options)


def _architecture_with(saved: Architecture, options: dict[str, Any]) -> Architecture:
    options = options | {
        name: PriorSpec.of(options[name]) for name in ("scale_prior", "latent_prior") if name in options
    }
    if "model" in options:
        options["model"] = "-".join(split_name(options["model"]))
    return Architecture.checked(**dict(saved) | options)


def source_for(preset: str, name: str = "photos", root: str | None = None, **options: Any) -> Source:
    """The data, cut as the preset wants it unless the options say otherwise."""
    source = describe_source(name, root, **options)
    usual = dict(PATCH_OPTIONS.get(preset, {})) if gives_patches(source) else {}
    if name == "photos":  # eight pictures do not hold more distinct patches
        usual.pop("patch_count", None)
    return describe_source(name, root, **usual | given(options))


def default_folder(model: str, data: str | None, init: Path | None, resume: bool) -> Path:
    """`runs/MODEL-DATA` or `runs/INIT-continued`, numbered past any that are taken; to resume, the last that is."""
    if init:
        name = f"{init.resolve().name}-continued"
    else:
        name = f"{'-'.join(split_name(model))}-{Path(data or 'photos').absolute().stem}"
    previous = RUNS / name
    for number in count(1):
        folder = RUNS / (name if number == 1 else f"{name}-{number}")
        if RunFolder(folder).is_vacant():
            break
        previous = folder
    return previous if resume else folder


def _sort(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The flags that were given, as options of the data, the model and the plan."""
    flags = {"name" if key == "data" else key: value for key, value in given(flags).items()}
    data, model, plan = (
        {key: value for key, value in flags.items() if key in keys}
        for keys in (Source.model_fields, Architecture.model_fields, [*Plan.model_fields, "epochs"])
    )
    return data, model, plan
