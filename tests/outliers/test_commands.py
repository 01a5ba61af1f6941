"""`score` and `encode` as a user calls them: their tables, their files and their messages."""

import csv
import ntpath
import shutil
import sys
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from helpers import run_command
from outliers.pictures import as_tensor, save_each, textures
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.report.outliers import map_stems

TO_THE_LAST_BIT = torch.__version__ >= "2.13"  # older kernels round by a row's place in its batch


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", ["own_run", "trained", "twin"])
def test_a_score_depends_on_neither_batch_nor_chance(name, request):
    run = request.getfixturevalue(name)
    x = run.load_data().test[:150]
    together = ea.score(run, x).drop(columns="path")
    assert together["error"].eq("").all()
    for rows in ([77], [149, 3, 64]):
        apart = ea.score(ea.load(run.path), x[rows]).drop(columns="path")
        pd.testing.assert_frame_equal(apart, together.iloc[rows].reset_index(drop=True), check_exact=TO_THE_LAST_BIT)


def test_files_arrays_and_lossless_forms_agree(own_run, folder):
    file = next(folder.rglob("*.png"))
    pixels = np.asarray(Image.open(file))
    Image.fromarray(pixels.astype("u2") * 257).save("deep.tif")
    Image.fromarray(pixels).convert("RGBA").save("colour.png")
    scores = [
        ea.score(own_run, source)["outlier_score"].item()
        for source in (file, "deep.tif", ["colour.png"], pixels, [pixels])
    ]
    assert len(set(scores)) == 1


def test_the_command_keeps_going_and_names_stay_text(cli, own_run, folder):
    names = ["=SUM(1).png", "<b>.png", 'a, "b"\n.png', "-1 é.png", "@x.png"]
    for name, source in zip(names, folder.rglob("*.png")):
        shutil.copy(source, name)
    Path("broken.png").write_text("?")
    output = cli("score", own_run.path, "--out", "s.csv", "--page", "p.html", "--", *names, "broken.png")
    assert "Scored 5 images" in output
    assert "1 could not be read" in output
    *good, bad = rows_of("s.csv")
    assert [Path(row["path"]).name for row in good] == names
    assert not any(row["path"][0] in "=+-@" for row in good)
    assert all(row["flagged"] in ("True", "False") and float(row["width"]) > 0 and not row["error"] for row in good)
    assert (bad["outlier_score"], bad["flagged"]) == ("", "")
    assert "cannot be read" in bad["error"]
    page = Path("p.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;.png" in page
    assert "<b>" not in page


def test_known_outliers_are_measured(cli, own_run, folder):
    np.save("noise.npy", np.random.default_rng(0).random((20, 40, 50)))
    assert "AUROC 1.0000" in cli(
        "score", own_run.path, folder / "class 0", ".", "--outliers", "noise.npy", "--out", "s.csv"
    )
    assert [row["known_outlier"] for row in rows_of("s.csv")] == ["False"] * 178 + ["True"] * 20


def test_the_metrics_on_a_case_worked_by_hand():
    metrics = ea.outlier_metrics([0, 1, 2, 4, np.nan], [3, 5])
    assert metrics == pytest.approx({"auroc": 7 / 8, "aupr": (1 + 2 / 3) / 2, "fpr_at_95_recall": 1 / 4})


def test_mistakes_are_explained(cli, own_run, folder):
    Path("empty").mkdir()
    file = shutil.copy(next(folder.rglob("*.png")), "a.png")
    assert "no image files" in cli("score", own_run.path, "empty", "--out", "s.csv", status=1)
    assert "does not exist" in cli("score", own_run.path, "absent", "--out", "s.csv", status=2)
    assert "too few" in cli("score", own_run.path, file, "--out", "s.csv", "--false-alarm-rate", 0.001, status=1)
    assert "between 0 and 1" in cli("score", own_run.path, file, "--out", "s.csv", "--false-alarm-rate", 2, status=2)
    assert "one of the inputs" in cli("score", own_run.path, file, "--out", file, status=2)
    assert not Path("s.csv").exists()
    x = torch.rand(3, 1, 32, 32)
    x[1], x[2] = torch.nan, 7
    good, not_a_number, too_bright = ea.score(own_run, x)["error"]
    assert (good, "NaN" in not_a_number, "--intensity-range" in too_bright) == ("", True, True)


def test_encodings_in_each_format(cli, own_run, folder):
    files = sorted((folder / "class 2").iterdir())[:3]
    Path("broken.png").write_text("?")
    for name in ("codes.npz", "codes.csv", "codes.nc"):
        assert "Encoded 3 images; 1 could not" in cli(
            "encode", own_run.path, *files, "broken.png", "--no-refine", "--out", name
        )
    q = own_run.vae.posterior(
        torch.tensor(np.stack([Image.open(file) for file in files]) / 255).float()[:, None], refine=False
    )
    archive, table = np.load("codes.npz"), pd.read_csv("codes.csv")
    assert archive["path"].tolist() == table["path"].tolist() == [*map(str, files), "broken.png"]
    for z_std in (archive["z_std"], table.filter(like="z_std").values, xr.load_dataset("codes.nc")["z_std"].values):
        assert z_std[:3] == pytest.approx(q.z_std.numpy(), rel=1e-4)
        assert np.isnan(z_std[3]).all()


@pytest.mark.parametrize("name", ["whole_run", "patch_run"])
def test_a_map_is_bright_where_the_fault_is(cli, name, request):
    clean = textures(1, 32, seed=2)[0]
    spoiled = clean.astype(float)
    spoiled[4:12, 20:28] += np.random.default_rng(0).normal(0, 25, (8, 8))
    Path("in/deep").mkdir(parents=True)
    Image.fromarray(clean).save("in/clean.bmp")
    Image.fromarray(spoiled.clip(0, 255).astype("u1")).save("in/deep/spoiled.png")
    np.save("in/stack.npy", textures(2, 48, seed=3)[:, :41])
    Path("in/broken.png").write_text("?")
    run = request.getfixturevalue(name)
    arguments = ("score", run.path, "in", "--out", "s.csv", "--maps", "maps", "--page", "p.html")
    cli(*arguments)
    cli(*arguments)  # its own outputs may be replaced
    maps = {file.relative_to("maps").as_posix(): np.array(Image.open(file)) for file in Path("maps").rglob("*.png")}
    sizes = {"clean.png": (32, 32), "deep/spoiled.png": (32, 32), "stack[0].png": (41, 48), "stack[1].png": (41, 48)}
    assert {file: values.shape for file, values in maps.items()} == sizes
    found = maps["deep/spoiled.png"]
    row, column = np.unravel_index(found.argmax(), found.shape)
    assert 2 <= row < 14
    assert 18 <= column < 30
    assert found[4:12, 20:28].mean() > found[20:, :12].mean() + 50
    assert maps["clean.png"].mean() < 64
    assert Path("p.html").read_text(encoding="utf-8").count('alt="map"') == 4


def test_maps_of_namesakes_stay_apart_and_replace_nothing(cli, whole_run):
    Path("in").mkdir()
    for suffix, pixels in zip(("png", "bmp"), textures(2, 32, seed=2)):
        Image.fromarray(pixels).save(f"in/a.{suffix}")
    cli("score", whole_run.path, "in", "--out", "s.csv", "--maps", "maps")
    assert sorted(file.name for file in Path("maps").glob("*.png")) == ["a.bmp.png", "a.png.png"]
    before = Path(shutil.copy("in/a.png", "maps/a.png")).read_bytes()
    for folder, words in (("in", "one of the inputs"), ("maps", "left as it is")):
        assert words in cli("score", whole_run.path, "in/a.png", "--out", "t.csv", "--maps", folder, status=2)
        assert Path(folder, "a.png").read_bytes() == before


@pytest.mark.parametrize(
    ("model", "options", "scale_columns"),
    [("lognormal-normal", {"scales": 3}, 3), ("vae-normal", {"likelihood": "student-t"}, 1)],
)
def test_any_number_of_scales(cli, model, options, scale_columns):
    np.save("all.npy", textures(150, 8, seed=8))
    data = ea.load_data("all.npy", size=8)
    ea.fit(ea.build(model, data, network="dense", latents=8, **options), data, steps=2, warm_start=False, out="run")
    assert "Scored 150" in cli("score", "run", "all.npy", "--out", "s.csv", "--page", "p.html")
    for _ in range(2):
        cli("encode", "run", "all.npy", "--no-refine", "--out", "codes.csv")
    assert pd.read_csv("codes.csv").filter(like="s_mean").shape == (150, scale_columns)


def test_earlier_maps_are_not_scored(cli, whole_run):
    save_each(textures(3, 32, seed=2), Path("in"))
    cli("score", whole_run.path, "in", "--out", "first.csv", "--maps", "in/maps")
    assert len(list(Path("in/maps").glob("*.png"))) == 3
    assert "Scored 3 images" in cli("score", whole_run.path, "in", "--out", "second.csv")


def test_a_name_too_long_for_a_map_costs_only_that_map(cli, whole_run):
    save_each(textures(2, 32, seed=2), Path("in"))
    shutil.copy("in/0.png", f"in/{'a' * 240}.png")
    np.save(f"in/{'b' * 250}.npy", textures(2, 32, seed=3))  # with [0].png, it passes 255 characters
    output = cli("score", whole_run.path, "in", "--out", "s.csv", "--maps", "maps")
    assert "2 of the maps could not be written" in output
    assert len(rows_of("s.csv")) == 5
    assert sorted(file.stem for file in Path("maps").glob("*.png")) == ["0", "1", "a" * 240]


def test_maps_of_files_on_two_drives(monkeypatch):
    monkeypatch.setattr("pyro_eavae.report.outliers.PurePath", PureWindowsPath)
    monkeypatch.setattr("pyro_eavae.report.outliers.abspath", ntpath.abspath)
    assert list(map_stems([r"C:\scans\a.png", r"D:\scans\a.png"]).values()) == ["C/scans/a", "D/scans/a"]
    assert list(map_stems([r"C:\scans\a.png", r"C:\scans\x\b.png"]).values()) == ["a", "x/b"]


@pytest.mark.parametrize(("command", "options"), [("score", []), ("encode", ["--no-refine"])])
def test_a_result_is_replaced_by_a_different_one_only_on_request(cli, whole_run, command, options):
    save_each(textures(2, 32, seed=2), Path("in"))
    call = [command, whole_run.path, *options, "--out", "out.csv"]
    for _ in range(2):
        cli(*call, "in")
    assert "--overwrite" in cli(*call, "in/0.png", status=2)
    assert len(rows_of("out.csv")) == 2
    cli(*call, "in/0.png", "--overwrite")
    assert len(rows_of("out.csv")) == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_gives_a_message_and_leaves_no_file(whole_run):
    import resource

    save_each(textures(2, 32, seed=2), Path("in"))
    arguments = ["encode", whole_run.path, "in", "--no-refine", "--out", "out/codes.nc"]
    result = run_command(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048)))
    assert (result.returncode, "Could not write" in result.stderr) == (1, True)
    assert not list(Path("out").iterdir())


def test_encodings_are_the_true_posterior_unless_the_guides_is_asked_for(cli, whole_run):
    pixels = textures(2, 32, seed=7)
    np.save("two.npy", pixels)
    Path("broken.png").write_text("?")
    found = {}
    for refine, options in ((True, []), (False, ["--no-refine"])):  # 20 steps leave the guide inaccurate
        cli("encode", whole_run.path, "broken.png", "two.npy", *options, "--out", f"{refine}.npz")
        found[refine] = np.load(f"{refine}.npz")["z_std"][1:]
        expected = whole_run.vae.posterior(as_tensor(pixels), refine=refine).z_std.numpy()
        assert found[refine] == pytest.approx(expected, rel=1e-3)
    assert found[True] != pytest.approx(found[False], rel=1e-3)
    assert "No image" in cli("encode", whole_run.path, "broken.png", "--out", "none.npz", status=1)
