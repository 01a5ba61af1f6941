"""An output never replaces an input, a file of a run, or a file that others wrote."""

import os
import shutil
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import TINY, same_weights
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.cli import main
from pyro_eavae.outputs import RUN_FILES, OutputFolder
from pyro_eavae.runs.folder import RunFolder

REPORT = ["report.html", "results.json"]
QUICK_CHECKS = ["--images", 5, "--replicates", 2, "--temperatures", 1]
QUICK_AUDIT = ["--images", 5, "--draws", 8, "--chains", 2, "--nuts-images", 0]

# By command and option: the rest of a quick call, and the names to give the option or to plant in its folder.
FILE_OPTIONS = {
    ("sample", "--out"): (["run"], ["a.png"]),
    ("score", "--out"): (["run", "in"], ["a.csv"]),
    ("score", "--page"): (["run", "in", "--out", "scores.csv"], ["a.html"]),
    ("encode", "--out"): (["run", "in"], ["a.csv", "a.npz", "a.nc"]),
}
FOLDER_OPTIONS = {
    ("svi", "--out"): ([*TINY, "--steps", 2, "--no-tuned", "--overwrite"], [*REPORT, *RUN_FILES, ".lock"]),
    ("analyze", "--out"): (["run", "--only", 1], REPORT),
    ("ppc", "--out"): (["run", *QUICK_CHECKS], [*REPORT, "gamma-laplace.nc"]),
    ("audit", "--out"): (["run", *QUICK_AUDIT], [*REPORT, "audit.nc"]),
    ("reproduce", "--out"): (["--only", "mnist"], REPORT),
}
PICTURE_OPTIONS = {
    ("score", "--maps"): ["run", "in", "--out", "scores.csv"],
    ("restore", "--out"): ["in", "--steps", 1, "--no-second-pass"],
}
pytestmark = pytest.mark.filterwarnings("ignore::pyro_eavae.errors.EavaeWarning")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run with its report, and some inputs."""
    top = tmp_path_factory.mktemp("project")
    assert not call("svi", *TINY, "--steps", 2, "--no-tuned", "--out", top / "run").exit_code
    (top / "in").mkdir()
    pictures = np.random.default_rng(0).integers(256, size=(3, 48, 48), dtype="u1")
    Image.fromarray(pictures[0]).save(top / "in" / "a.png")
    np.savez(top / "in" / "b.npz", x=pictures[1:])
    return top


@pytest.fixture
def here(project):
    shutil.copytree(project, ".", dirs_exist_ok=True)


def call(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(before, *arguments):
    result = call(*arguments)
    assert result.exit_code, arguments
    assert {path: path.read_bytes() for path in before} == before, arguments


def test_every_output_option_is_tried():
    options = {
        (name, option.opts[0])
        for name, command in main.commands.items()
        for option in command.params
        if isinstance(option.type, click.Path) and option.opts[0] not in ("--run", "--mask", "--init")
    }
    assert options == {*FILE_OPTIONS, *FOLDER_OPTIONS, *PICTURE_OPTIONS}


@pytest.mark.parametrize(("command", "option"), FILE_OPTIONS)
def test_a_file_option_replaces_only_its_own_output(here, command, option):
    rest, names = FILE_OPTIONS[command, option]
    Path("mine").mkdir()
    for name in names:
        Path("mine", name).write_text("path,note\nmine,kept\n")
        os.symlink("../in/a.png", f"mine/link-{name}")
    Image.new("RGB", (520, 520), "red").save("mine/photo.png")
    before = contents("run", "in", "mine")
    for target in [path for path, content in before.items() if content]:
        assert_refused(before, command, *rest, option, target)
    for name in names * 2:
        assert not call(command, *rest, option, name).exit_code


@pytest.mark.parametrize(("command", "option"), FOLDER_OPTIONS)
def test_a_folder_option_replaces_no_foreign_file_or_input(here, command, option):
    rest, names = FOLDER_OPTIONS[command, option]
    for number, name in enumerate(names):
        (planted := Path(f"mine{number}", name)).parent.mkdir(parents=True)
        planted.write_text("mine")
        assert_refused(contents(f"mine{number}"), command, *rest, option, f"mine{number}")
    assert_refused(contents("in"), command, *rest, option, "in/a.png")


@pytest.mark.parametrize(("command", "option"), [key for key in FOLDER_OPTIONS if key[0] != "reproduce"])
@pytest.mark.usefixtures("short_loops")
def test_a_folder_option_leaves_a_run_and_inputs_alone_and_replaces_its_own_output(here, command, option, request):
    rest, _ = FOLDER_OPTIONS[command, option]
    if command != "analyze":
        request.getfixturevalue("no_figures")
    before = contents("in") if command == "svi" else contents("in", "run")
    for folder in ("in", "run"):
        call(command, *rest, option, folder)
        assert {path: path.read_bytes() for path in before} == before
    for path in contents("in").keys() - before.keys():
        path.unlink()
    Path("out/figures").mkdir(parents=True)
    Path("out/figures/mine.svg").write_text("<svg/>")
    for _ in range(2):
        assert not (result := call(command, *rest, option, "out")).exit_code, result.output
    assert Path("out/figures/mine.svg").read_text() == "<svg/>"


@pytest.mark.parametrize(("command", "option"), PICTURE_OPTIONS)
def test_a_folder_of_pictures_replaces_only_its_own(here, command, option, no_figures):
    rest = PICTURE_OPTIONS[command, option]
    for folder in ("out", "out", "in/out", "in/out"):
        assert not (result := call(command, *rest, option, folder)).exit_code, result.output
    shutil.rmtree("in/out")
    written = [path.relative_to("out") for path in contents("out") if not path.name.startswith(".")]
    for number, name in enumerate({name.suffix: name for name in written}.values()):
        (planted := Path(f"mine{number}", name)).parent.mkdir(parents=True)
        planted.write_text("mine")
        assert_refused(contents(f"mine{number}"), command, *rest, option, f"mine{number}")
    before = contents("in", "run")
    for folder in ("in", "run", ".", "in/a.png"):
        call(command, *rest, option, folder)
        assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("name", ["metrics.csv", "data.safetensors"])
def test_a_users_file_inside_a_run_is_not_overwritten_with_it(here, name):
    Path("run", name).write_text("mine")
    assert_refused(contents("run"), "svi", *TINY, "--out", "run", "--overwrite")


def test_a_table_that_the_user_has_added_to_is_theirs(here):
    call("score", "run", "in", "--out", "a.csv")
    Path("a.csv").write_text("".join(f"{line},checked\n" for line in Path("a.csv").read_text().splitlines()))
    assert_refused(contents("."), "score", "run", "in", "--out", "a.csv")


def test_a_picture_that_the_user_has_edited_is_theirs():
    OutputFolder("out", "a map").write("a.png", b"ours")
    OutputFolder("out", "a map").write("a.png", b"ours again")
    Path("out/a.png").write_bytes(b"edited")
    with pytest.raises(ea.EavaeError, match="left as it is"):
        OutputFolder("out", "a map").write("a.png", b"ours")


def train(data, steps=4, **options):
    vae = ea.build("gamma-laplace", data)
    return ea.fit(vae, data, steps=steps, check_every=2, device="cpu", tuned=False, **options)


def interrupt(metrics):
    if metrics["step"] == 4:
        raise KeyboardInterrupt


def test_the_old_run_stays_until_the_new_one_is_finished(here, tiny, no_figures):
    before = contents("run")
    with pytest.raises(ea.EavaeError):
        train(tiny, out="run", overwrite=True, learning_rate=1e9)
    assert contents("run") == before
    with pytest.raises(KeyboardInterrupt):
        train(tiny, 6, out="run", overwrite=True, callback=interrupt)
    assert before.items() <= contents("run").items()
    assert not call("svi", "--resume", "--out", "run", "--device", "cpu").exit_code
    assert same_weights(ea.load("run").vae, train(tiny, 6).vae)
    assert not contents("run/figures")  # those of the old run
    assert not [path for path in Path("run").glob(".*") if path.is_dir()]


def test_a_kill_while_the_runs_change_places_leaves_the_new_one(here, tiny, monkeypatch):
    def killed(folder):
        Path(folder.path, "weights.safetensors").unlink()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "take_successor", killed)
        train(tiny, out="run", overwrite=True)
    assert same_weights(ea.load("run").vae, train(tiny).vae)
    train(tiny, out="run", resume=True)
    assert Path("run/weights.safetensors").is_file()
