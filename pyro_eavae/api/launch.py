"""From options by name to trained runs.

`svi` first begins its run on disk, and any twin. Then it finishes whatever the folders hold, as `--resume` does.
"""

import inspect
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import torch

from pyro_eavae.api.build import build
from pyro_eavae.api.fit import begin, fit
from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.sources import NAMED, describe_source, gives_patches, is_a_path, load_source, relocated
from pyro_eavae.devices import pick_device
from pyro_eavae.distributions.helpers import deep_copy
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.parts import has_sigma
from pyro_eavae.models.priors import PriorSpec, parse_prior, split_name
from pyro_eavae.runs import workers
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.manifest import USUAL_LOSS, Manifest, Provenance, differences
from pyro_eavae.runs.plan_run import plan_run
from pyro_eavae.runs.run import Run, load, saved_model
from pyro_eavae.runs.run_data import inherited_state, reload_data, settle_data
from pyro_eavae.settings import given
from pyro_eavae.threads import at_most
from pyro_eavae.training.distributed import on_rank_zero, world_size
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.presets import PATCH_OPTIONS

Options = dict[str, Any]
PRIORS = ("scale_prior", "latent_prior")
OF_THE_DATA = {"data", *Source.model_fields}
OF_THE_MODEL = set(inspect.signature(build).parameters) - {"data", "seed"}
OF_THE_SCALE = {"scale_prior", "scale_guide", "scales", "scale_branch", "reads_contrast", "beta_s"}


def make_model(data: Data, options: Options) -> tuple[EAVAE, Options]:
    """The model that the options of `build` describe, or that of the run `init`; and the options left for `fit`."""
    of_model = {name: value for name, value in options.items() if name in OF_THE_MODEL}
    of_fit = {name: value for name, value in options.items() if name not in (*OF_THE_MODEL, "init")}
    if "init" not in options:
        # Each run trains its own copy of a user's modules.
        return build(data=data, seed=options.get("seed", 0), **deep_copy(of_model)), of_fit
    parent = load(options["init"])
    if listed := _model_differences(parent.settings.architecture, of_model):
        raise UsageError(f"--init keeps the model of {parent.path}, whose {listed}.")
    if parent.settings.loss != USUAL_LOSS and "loss" not in options:
        warn(f"{parent.path} was trained with {parent.settings.loss}, and this run takes {USUAL_LOSS}.")
    return parent.vae, {"detector": parent.settings.has_detector} | of_fit


def train_with_twin(out: Path, flags: Options, twin: bool, device: str, resume: bool, overwrite: bool) -> list[Run]:
    """What `svi` trains: its run, followed by any twin."""
    place, options = RunFolder(out), _without(from_flags(flags), OF_THE_DATA)
    with ExitStack() as stack:
        folder, saved = on_rank_zero(lambda: stack.enter_context(place.claimed(resume, overwrite)))
        if saved is None and not flags.keys() & {"model", "init"}:
            raise UsageError(f"Give --model, such as --model gamma-laplace. {out} holds no run to resume.")
        if twin and not saved:
            twin_options(options)  # it may refuse, and no data has been read yet
        data = _saved_data(saved, from_flags(flags)) if saved else data_for(flags)

        def begin_both() -> RunFolder | None:
            """The twin comes first, so that a run which names a twin has one. It returns the twin's folder."""
            run, vae, settled = (saved, None, data) if saved else _planned(data, options, device)
            found = next((each for each in (place.twin.replacement, place.twin) if each.holds(run.settings.twin)), None)
            if found is None and (twin or run.settings.twin is not None):
                if resume and place.twin.is_occupied():
                    raise EavaeError(f"{place.twin.path} holds another run than this one's twin. Move it away first.")
                twins = twin_options(_options_of(saved.settings, data) if saved else options)
                with place.twin.claimed(resume=False, overwrite=overwrite) as (found, _):
                    begin(found, *_planned(data, twins, device))
                run = run.with_settings(twin=found.read_manifest().run_id)
            if vae is not None:
                begin(folder, run, vae, settled)
            elif run is not saved:
                folder.write(run.settings, {})
            return found

        twin_folder = on_rank_zero(begin_both)
        finish = partial(_finish, folder.path, data, device, _without(options, {*OF_THE_MODEL, "init"}))
        runs = _side_by_side(finish, twin_folder, data, device) if twin_folder else [finish()]
        if twin_folder and twin_folder.path != place.twin.path:
            on_rank_zero(place.twin.take_replacement)  # only now, so that the old pair stays until both have finished
    for run, its in zip(runs, (place, place.twin)):
        run.path = its.path
    return runs


def _planned(data: Data, options: Options, device: str) -> tuple[Provenance, EAVAE, Data]:
    vae, of_fit = make_model(data, options)
    data = settle_data(vae, data)
    return plan_run(vae, data, of_fit), vae.to(pick_device(device)), data


def _options_of(saved: Manifest, data: Data) -> Options:
    """Those that give a run's model and plan. What the preset chose is left to it, since a twin's may differ."""
    if saved.own_parts or saved.parent or saved.loss != USUAL_LOSS:
        raise UsageError("--twin cannot go with a run that has a parent, a loss or parts of your own.")
    usual = dict(make_plan(saved_model(saved), data, steps=saved.plan.steps))
    chosen = {name: value for name, value in saved.plan if name == "steps" or value != usual[name]}
    flags = given(saved.architecture.model_dump(include=OF_THE_MODEL)) | chosen | {"detector": saved.has_detector}
    if not has_sigma(saved.architecture.likelihood):
        flags = _without(flags, {"sigma", "learn_sigma"})
        if len(data.shape) > 1:  # the preset's, which such a likelihood of images does not use
            flags = _without(flags, {"background"})
    return from_flags(flags)


def _finish(folder: Path, data: Data, device: str, options: Options) -> Run:
    """Finish a run that is begun, with the model and the settings that its folder has. `options` must agree."""
    run = RunFolder(folder).read_provenance()
    vae = saved_model(run.settings)
    vae.provenance = run
    options = {"detector": run.settings.has_detector} | options
    return fit(vae, data, out=folder, resume=True, device=device, **options)


def _side_by_side(model: partial[Run], twin_folder: RunFolder, data: Data, device: str) -> list[Run]:
    """The model trains here, where its progress shows, while a worker trains the twin. GPUs train one at a time."""
    twin = partial(_finish, twin_folder.path.absolute(), data, device, {})
    if joblib.cpu_count() == 1 or world_size() > 1 or pick_device(device).type != "cpu":
        return [model(), twin()]
    threads = max(1, torch.get_num_threads() // 2)  # also when one has finished, so that resuming stays exact
    calls = {} if twin_folder.is_finished() else {"twin": partial(_on_threads, threads, twin)}
    with workers.started(calls, jobs=2) as outcomes:
        run = _on_threads(threads, model)
        list(outcomes)
    return [run, _on_threads(threads, twin)]  # this loads it; or, if the worker failed, finishes it or raises why


def _on_threads(count: int, train: partial[Run]) -> Run:
    with at_most(count):
        return train()


def from_flags(flags: Options) -> Options:
    """Options as the command line gives them, made into those of `build` and `fit`."""
    options = dict(flags)
    for name in flags.keys() & PRIORS:
        options[name] = parse_prior(flags[name]) if isinstance(flags[name], str) else PriorSpec(**flags[name]).create()
    if isinstance(flags.get("hidden"), str):
        options["hidden"] = flags["hidden"].split(",")
    if flags.get("fading") == 0 and "model" in flags and "init" not in flags:
        options["reads_contrast"] = False
    return options


def twin_options(options: Options) -> Options:
    """Those of the plain VAE that has the same settings, but for those about the scale."""
    if "init" in options or split_name(options["model"])[0] == "vae":
        raise UsageError("--twin needs an EA-VAE as --model, and cannot go with --init.")
    return without_scale(options) | {"model": f"vae-{split_name(options['model'])[1]}", "twin_of": options["model"]}


def without_scale(options: Options) -> Options:
    learned = "z" if options.get("learn_prior") in ("z", "both") else None
    return given(_without(options, OF_THE_SCALE) | {"learn_prior": learned})


def data_for(flags: Options) -> Data:
    """The data that a command's options describe. After `init`, they default to those of that run."""
    options = _of_the_data(flags)
    if "init" not in flags:
        split_name(flags.get("model", ""))  # a wrong name is refused before any data is read
        return load_source(source_for(flags.get("preset", "quick"), **options))
    parent = RunFolder(flags["init"]).read_provenance()
    if not parent.settings.is_finished:
        raise UsageError(f"{flags['init']} is unfinished. Finish it first, with `svi --resume --out {flags['init']}`.")
    if "name" not in options and parent.settings.data.source is None:
        return reload_data(parent)
    data = load_source(_source_after(parent, options), inherited_state(parent, options.get("root")))
    if (kind := data.preparation.kind) != parent.preparation.kind:
        raise UsageError(f"{flags['init']} was trained on {parent.preparation.kind}, and this data is {kind}.")
    return data


def source_for(preset: str, name: str = f"{NAMED}photos", root: str | None = None, **options: Any) -> Source:
    """The data, cut as the preset wants it unless the options say otherwise."""
    source = describe_source(name, root, **options)
    usual = dict(PATCH_OPTIONS.get(preset, {})) if gives_patches(source) else {}
    if source.name == "photos":  # eight pictures do not hold more distinct patches
        usual.pop("patch_count", None)
    return describe_source(name, root, **usual | given(options))


def _saved_data(run: Provenance, options: Options) -> Data:
    """A stopped run's data. Options that are given again must agree with its settings, but the data may have moved."""
    saved, of_data = run.settings, _of_the_data(options)
    listed = _model_differences(saved.architecture, {key: options[key] for key in options.keys() & OF_THE_MODEL})
    if "init" in options and saved.parent and saved.parent.path != options["init"]:
        listed = f"it went on from {saved.parent.path}"
    if of_data.keys() - {"root"}:
        run = run.with_data_record(source=_source_with(saved.data.source, of_data))
        moved = ("data name",) if saved.data.pictures else ()  # the split record knows them under any name
        listed = listed or differences(saved.defining_settings(), run.settings.defining_settings(), moved)
    if listed:
        raise UsageError(f"The run in {run.path} has other settings: {listed}. Give another --out.")
    return reload_data(run, of_data.get("root"))


def _source_after(parent: Provenance, options: Options) -> Source:
    """The parent's data, or new data that is cut, scaled and grouped as the parent's was."""
    source, shape = parent.settings.data.source, parent.settings.architecture.shape
    if source and "name" not in options:
        return _source_with(source, options)
    new = describe_source(options["name"], options.get("root"))
    usual: Options = {}
    if parent.preparation.kind != "vectors":
        usual = {"size": shape[-1], "colour": {1: False, 3: True}.get(shape[0])}
    if source:
        usual |= {name: getattr(source, name) for name in ("intensity_range", "out_of_range", "patch_count")}
        if is_a_path(new):
            usual |= {name: getattr(source, name) for name in ("group_by", "covariates", "labels", "ignore")}
    if parent.preparation.kind == "patches":
        usual["patches"] = not gives_patches(new)
    return describe_source(**usual | options)


def _source_with(saved: Source | None, options: Options) -> Source:
    if saved is None:
        raise UsageError("This run was trained on tensors, so it takes no options for its data.")
    fields = dict(relocated(saved, options.get("root"))) | _without(options, {"root"})
    return describe_source(**fields) if "name" in options else Source.checked(**fields)


def _model_differences(saved: Architecture, options: Options) -> str:
    options = options | {name: PriorSpec.of(options[name]) for name in PRIORS if name in options}
    if "model" in options:
        options["model"] = "-".join(split_name(options["model"]))
    return differences(dict(saved), dict(Architecture.checked(**dict(saved) | options)))


def _of_the_data(flags: Options) -> Options:
    return {"name" if key == "data" else key: value for key, value in flags.items() if key in OF_THE_DATA}


def _without(options: Options, names: set[str]) -> Options:
    return {name: value for name, value in options.items() if name not in names}
