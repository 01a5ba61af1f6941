"""An output never replaces an input, a file of a run, a file that others wrote, or a different result."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import REPOSITORY, TINY
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.cli import main
from pyro_eavae.files import CHECKSUMS, RUN_FILES, Outputs, WriteError, is_our_output, locked

REPORT = ["report.html", "results.json"]
QUICK_CHECKS = ["--images", 5, "--replicates", 2, "--temperatures", 1]
QUICK_AUDIT = ["--images", 5, "--draws", 8, "--chains", 2, "--nuts-images", 0]

# By command and option: the rest of a quick call, and the names to give the option or to plant in its folder.
FILE_OPTIONS = {
    ("sample", "--out"): (["run"], ["a.png"]),
    ("score", "--out"): (["run", "in"], ["a.csv"]),
    ("score", "--page"): (["run", "in", "--out", "scores.csv"], ["a.html"]),
    ("encode", "--out"): (["run", "in", "--no-refine"], ["a.csv", "a.npz", "a.nc"]),
}
FOLDER_OPTIONS = {
    ("svi", "--out"): (
        [*TINY, "--steps", 2, "--latents", 4, "--no-tuned", "--overwrite"],
        [*REPORT, *RUN_FILES, ".lock"],
    ),
    ("analyze", "--out"): (["run", "--only", 1], REPORT),
    ("ppc", "--out"): (["run", *QUICK_CHECKS], [*REPORT, "gamma-laplace.nc"]),
    ("audit", "--out"): (["run", *QUICK_AUDIT], [*REPORT, "audit.nc"]),
    ("compare", "--out"): (["run", "--images", 5], REPORT),
    ("sweep", "--out"): ([*TINY, "--steps", 2, "--latents", 4, "--no-tuned", "--seeds", 1, "--jobs", 1], REPORT),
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
    assert not call("svi", *TINY, "--steps", 2, "--latents", 4, "--no-tuned", "--out", top / "run").exit_code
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
    paths = (path for folder in folders for path in Path(folder).rglob("*") if path.name != CHECKSUMS)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def assert_refused(before, *arguments):
    result = call(*arguments)
    assert result.exit_code, arguments
    assert {path: path.read_bytes() for path in before} == before, arguments


def test_every_output_option_is_tried():
    options = {
        (name, option.opts[0])
        for name, command in main.commands.items()
        for option in command.params
        if isinstance(option.type, click.Path) and option.opts[0] not in ("--run", "--mask", "--init", "--substitute")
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
    path = Path("out/a.png")
    Outputs("a map").write(path, b"ours")
    Outputs("a map").write(path, b"OURS")
    assert is_our_output(path)
    assert not is_our_output(shutil.copy(path, "out/copy.png"))
    path.write_bytes(b"mine")
    assert not is_our_output(path)
    with pytest.raises(ea.EavaeError, match="left as it is"):
        Outputs("a map", overwrite=True).write(path, b"ours")


def test_every_command_that_writes_can_be_told_to_overwrite():
    for name in {name for name, _ in (*FILE_OPTIONS, *FOLDER_OPTIONS, *PICTURE_OPTIONS)}:
        assert "--overwrite" in [option.opts[0] for option in main.commands[name].params], name


def test_changed_inputs_make_a_different_result():
    source, out = Path("in.txt"), Path("out.txt")
    source.write_text("one")
    Outputs("count", [source]).write(out, "1")
    source.write_text("one two")
    with pytest.raises(ea.EavaeError, match="--overwrite"):
        Outputs("count", [source]).write(out, "2")
    assert out.read_text() == "1"
    Outputs("count", [source], overwrite=True).write(out, "2")
    Outputs("count", [source]).write(out, "2")
    with pytest.raises(ea.EavaeError, match="one of the inputs"):
        Outputs("count", [out], overwrite=True).write(out, "3")


@pytest.mark.usefixtures("no_figures")
def test_a_second_run_of_the_same_name_keeps_the_first_ones_report(here, tiny):
    train(tiny, out="B/run", detector=False)
    assert not call("analyze", "run", "--only", 1).exit_code
    before = contents("runs")
    assert_refused(before, "analyze", "B/run", "--only", 1)
    assert not call("analyze", "B/run", "--only", 1, "--overwrite").exit_code
    assert contents("runs") != before
    assert_refused(contents("run"), "analyze", "B/run", "--only", 1, "--out", "run", "--overwrite")


@pytest.mark.usefixtures("no_figures")
def test_a_sweeps_page_follows_its_sweep_and_replaces_no_other_report():
    sweep = ["sweep", *FOLDER_OPTIONS["sweep", "--out"][0], "--out", "out"]
    ea.Report("Another", [], []).save("out")
    assert_refused(contents("out"), *sweep)
    assert not call(*sweep, "--overwrite").exit_code
    assert "2 runs" in call(*sweep, "--seeds", 2).output


def test_a_saved_report_is_replaced_only_on_request():
    first, second = (ea.Report(title, [], []) for title in ("First", "Second"))
    first.save("out")
    first.save("out")
    with pytest.raises(ea.EavaeError, match="overwrite"):
        second.save("out")
    assert "Second" in second.save("out", overwrite=True).read_text()


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("arguments", [["--resume"], [*TINY, "--steps", 3, "--no-tuned", "--overwrite"]])
def test_a_report_without_checksums_neither_blocks_its_run_nor_is_lost(here, arguments):
    for record in Path("run").rglob(CHECKSUMS):
        record.unlink()
    page = Path("run/report.html").read_bytes()
    assert not (result := call("svi", "--out", "run", *arguments)).exit_code, result.output
    assert is_our_output("run/report.html")
    assert [path.read_bytes() for path in Path("run").glob("earlier-report*/report.html")] == [page]


def test_two_commands_cannot_write_one_folder(here):
    with locked(Path("out")), ThreadPoolExecutor() as other, pytest.raises(ea.EavaeError, match="Another process"):
        other.submit(ea.analyze, ea.load("run"), "out").result()
    assert not Path("out/report.html").exists()


def test_a_name_that_only_just_fits_is_written_and_a_longer_one_costs_only_itself():
    outputs = Outputs("maps")
    with pytest.raises(WriteError):
        outputs.write(Path("a" * 300), "map")
    outputs.write(Path("b" * 250), "map")
    assert sorted(os.listdir()) == [CHECKSUMS, "b" * 250]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_the_earlier_file_and_no_partial_one():
    program = """
import pathlib, resource
from pyro_eavae.files import Outputs
Outputs("a").write(pathlib.Path("a.nc"), "small")
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
Outputs("a").write(pathlib.Path("a.nc"), "large" * 1000)
"""
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert "Could not write a.nc" in result.stderr
    assert sorted(os.listdir()) == [CHECKSUMS, "a.nc"]
    assert Path("a.nc").read_text() == "small"
    assert is_our_output("a.nc")


def test_a_file_that_another_program_holds_open_costs_only_itself(monkeypatch):
    replace = Path.replace

    def as_on_windows(scratch, path):
        if path.name == "report.html":
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(scratch, path)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    with pytest.raises(ea.EavaeError, match=r"report\.html.*another program has it open"):
        ea.Report("Title", [], []).save("out")
    assert [path.name for path in contents("out") if path.name != ".lock"] == ["results.json"]


def test_a_damaged_record_still_vouches_for_its_whole_lines():
    Outputs("a").write(Path("a.csv"), "a")
    with open(CHECKSUMS, "ab") as record:
        record.write(b'\n[1]\n\xff\n{"name": "cut o')
    Outputs("b").write(Path("b.csv"), "b")
    assert is_our_output("a.csv")
    assert is_our_output("b.csv")


def train(data, steps=4, **options):
    vae = ea.build("gamma-laplace", data)
    return ea.fit(vae, data, steps=steps, check_every=2, device="cpu", tuned=False, **options)
