"""A program written against a release keeps working."""

import copy
import json

import pytest
from helpers import REPOSITORY
from surface import surface

import pyro_eavae as ea

RELEASED = {
    path.name: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted(REPOSITORY.glob("tests/released/*-surface.json"))
}

# The first release took these through `**options`, so its signatures do not list them.
OPTIONS = {
    "build": "latents network encoder hidden scale_branch likelihood sigma learn_sigma scale_guide latent_guide",
    "fit": "steps epochs batch_size learning_rate rate_schedule weight_decay clip_norm beta_z beta_s warm_start "
    "check_every check_images patience seed tuned",
    "load_data": "size patches patch_count colour intensity_range group_by substitute",
    "audit": "images draws chains nuts_images seed",
    "ppc": "images replicates temperatures seed",
}


def broken_arguments(old, new):
    named = {name: argument for name, argument in old.items() if not argument[0].startswith("VAR_")}
    yield from (name for name, argument in named.items() if new.get(name) != argument)
    positional = [name for name, (kind, _) in old.items() if kind.startswith("POSITIONAL")]
    if list(new)[: len(positional)] != positional:
        yield "the order"
    for name, (kind, default) in new.items():
        if name not in old and default == "required" and not kind.startswith("VAR_"):
            yield name


def is_narrower(now, was):
    if any(now[key] != was[key] for key in ("values", "repeats", "required")):
        return True
    return now["choices"] and not (was["choices"] and set(was["choices"]) <= set(now["choices"]))


def breaks(old, new):
    for name, arguments in old["arguments"].items():
        yield from (f"{name}: {each}" for each in broken_arguments(arguments, new["arguments"][name]))
    for name, members in old["members"].items():
        for member, arguments in members.items():
            if member not in new["members"][name]:
                yield f"{name}.{member}"
            elif arguments:
                yield from (f"{member}: {each}" for each in broken_arguments(arguments, new["members"][name][member]))
    for command, flags in old["flags"].items():
        for flag, was in flags.items():
            now = new["flags"][command].get(flag)
            if now is None or is_narrower(now, was):
                yield f"{command} {flag}"
        yield from (flag for flag, now in new["flags"][command].items() if now["required"] and flag not in flags)


@pytest.mark.parametrize("release", RELEASED)
def test_every_released_name_argument_and_flag_is_still_there(release):
    assert list(breaks(RELEASED[release], surface())) == []


def test_a_break_would_be_seen():
    first = RELEASED["v1-surface.json"]
    changed = copy.deepcopy(first)
    del changed["flags"]["svi"]["--grey"], changed["members"]["EAVAE"]["x_given"]
    changed["arguments"]["load"]["device"][1] = "'auto'"
    assert list(breaks(first, changed)) == ["load: device", "EAVAE.x_given", "svi --grey"]


@pytest.mark.parametrize("function", OPTIONS)
def test_released_options_are_still_taken(function):
    arguments = surface()["arguments"][function]
    assert set(OPTIONS[function].split()) <= set(arguments) or ["VAR_KEYWORD", "required"] in arguments.values()


def test_the_released_constructor_and_attributes(trained):
    vae = ea.EAVAE(trained.vae.architecture, trained.vae.scale_prior, trained.vae.latent_prior)
    assert not vae.is_trained
    vae.load_state_dict(trained.vae.state_dict())
    x = trained.load_data().test[:4]
    assert vae.moments(vae.encode(x), x.device).width.equal(trained.vae.posterior(x).width)
    assert (vae.likelihood.sigma, vae.noise_level) == pytest.approx((0.46, 0.46))
