"""A call or a command that a release took is still taken, unless the changelog gives its upgrade step."""

import inspect
import json

import pytest
from helpers import REPOSITORY
from torch import nn

import pyro_eavae as ea
from pyro_eavae.cli import main

RELEASES = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted(REPOSITORY.glob("tests/released/*-surface.json"))
}
# What the manuals showed. Other members, and the constructors of results, were never public.
METHODS = {
    "EAVAE": "model guide posterior decode reconstruct sample x_given z_prior s_guide z_guide once_per_data_set encode",
    "Run": "load_data prepare to_pixels",
    "Report": "save",
}
NOT_CONSTRUCTED = ("EAVAE", "Posterior", "Report", "Restoration", "Run", "EavaeError", "EavaeWarning")
# The releases took these through `**options`, so their signatures do not list them.
OPTIONS = {
    "load_data": "size patches patch_count colour intensity_range out_of_range group_by substitute",
    "ppc": "images replicates temperatures seed",
}
REMOVED = {"load": ["scale_prior", "latent_prior"], "Data": ["test_scenes", "source", "test_grids", "ledger"]}


def lost_arguments(released, function):
    """The names that a function no longer takes, or no longer takes in the same position."""
    now = list(inspect.signature(function).parameters)
    named = {name: kind for name, (kind, _) in released.items() if not kind.startswith("VAR_")}
    moved = [
        name for at, (name, kind) in enumerate(named.items()) if "POSITIONAL" in kind and now[at : at + 1] != [name]
    ]
    return [name for name in named if name not in now or name in moved]


@pytest.mark.parametrize("release", RELEASES)
def test_released_arguments_are_still_taken(release):
    for name, arguments in RELEASES[release]["arguments"].items():
        if name == "Data":  # all but its splits were shown as keywords
            arguments = {key: ["POSITIONAL" * (at < 3), None] for at, key in enumerate(arguments)}
        if name not in NOT_CONSTRUCTED:
            assert set(lost_arguments(arguments, getattr(ea, name))) <= set(REMOVED.get(name, ())), name
    for name, methods in METHODS.items():
        for method in methods.split():
            arguments = RELEASES[release]["members"][name].get(method, {})
            assert lost_arguments(arguments, getattr(getattr(ea, name), method)) == [], method


@pytest.mark.parametrize("function", OPTIONS)
def test_released_options_are_named_arguments(function):
    assert set(OPTIONS[function].split()) <= set(inspect.signature(getattr(ea, function)).parameters)


@pytest.mark.parametrize("release", RELEASES)
def test_released_flags_are_still_taken(release):
    for command, flags in RELEASES[release]["flags"].items():
        now = {
            flag for parameter in main.commands[command].params for flag in parameter.opts + parameter.secondary_opts
        }
        assert {flag for flag in flags if flag.startswith("-")} <= now, command


def test_a_lost_or_moved_argument_would_be_seen():
    released = {"x": ["POSITIONAL_OR_KEYWORD", None], "y": ["POSITIONAL_OR_KEYWORD", None], "z": ["KEYWORD_ONLY", None]}
    assert lost_arguments(released, lambda x, new, y: None) == ["y", "z"]


def test_a_model_shows_what_the_manual_shows_and_little_else():
    program = "model guide s_prior z_prior x_given encode s_guide z_guide once_per_data_set"
    questions = "posterior reconstruct impute decode sample as_encoder scale_prior latent_prior device"
    added = {name for name in set(dir(ea.EAVAE)) - set(dir(nn.Module)) if not name.startswith("_")}
    assert added == {*program.split(), *questions.split(), "parts", "queries"}
