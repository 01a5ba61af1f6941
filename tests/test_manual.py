"""The notebooks, and every program and command in the manual, run as written at a small size, with right results."""

import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import manual_results
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pyro
import pytest
import skimage.data
from helpers import REPOSITORY
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.runs.workers import make_all
from pyro_eavae.settings import Settings

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
PAGES += [REPOSITORY / "data" / "README.md"]
# The most that any setting of these names may be. A wrong name or value still fails as it would for a user.
CAPS = {"steps": 20, "patch_count": 500, "images": 5, "draws": 8, "nuts_images": 0, "temperatures": 2, "replicates": 8}
LARGEST_NOTEBOOK = 2**20  # bytes: code hosts give up on much more
SMALL = """
from functools import partial
import torch, pyro_eavae as ea
torch.set_num_threads(1)
SIZE, STEPS, SEEDS, IMAGES, DRAWS, FILES = 5, 20, 2, 5, 8, 120
ea.load_data = partial(ea.load_data, patch_count=500)
ea.ppc = partial(ea.ppc, temperatures=2)
"""


def shows_a_figure(notebook):
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    return any("image/png" in output or "<img" in output.get("text/html", "") for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    assert shows_a_figure(notebook), "save it with its outputs: make notebooks"
    assert path.stat().st_size < LARGEST_NOTEBOOK
    parameters.source = SMALL
    nbclient.execute(notebook, timeout=300)
    assert shows_a_figure(notebook)


def blocks_of(text):
    """The Python programs, and the `eavae` commands, in their order."""
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.M | re.S):
        lines = [
            shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines() if language == "sh"
        ]
        yield from [block] if language == "python" else (line[1:] for line in lines if line[:1] == ["eavae"])


@pytest.fixture
def follow(cli, own_run, folder, monkeypatch, no_figures, capsys):
    """Does what a page says, in a folder that has the files and runs which the manual assumes.

    It returns the page's variables, and what was printed.
    """
    checked = Settings.checked.__func__

    def capped(cls, **values):
        is_restore = "second_pass" in cls.model_fields  # it would refuse steps beside --run. Its plan is capped later
        for name in () if is_restore else CAPS.keys() & cls.model_fields.keys():
            values[name] = CAPS[name] if values.get(name) is None else min(values[name], CAPS[name])
        if values.get("name", "").endswith("photos"):
            values["size"] = 5
        return checked(cls, **values)

    def follow(text):
        shutil.copytree(folder, "pictures")
        shutil.copytree(folder / "class 0", "incoming", ignore=lambda _, names: sorted(names)[4:])
        if "--out runs/pictures\n" not in text:
            shutil.copytree(own_run.path, "runs/pictures")
        Path("noisy").mkdir()
        noisy = skimage.data.camera()[100:196, 200:296] + np.random.default_rng(0).normal(0, 15, (96, 96))
        Image.fromarray(noisy.clip(0, 255).astype("u1")).save("noisy/camera.png")
        if "runs/photos" in text and "--out runs/photos" not in text.replace("--resume --out", ""):
            data = ea.load_data("photos")
            ea.fit(ea.build("gamma-laplace", data), data, out="runs/photos")
        names, printed = {"__name__": "manual"}, ""
        with pyro.get_param_store().scope():
            for block in blocks_of(text):
                if isinstance(block, str):
                    exec(block, names)
                else:
                    printed += cli(*block)
        return SimpleNamespace(**{"text": text} | names), printed + capsys.readouterr().out

    monkeypatch.setattr(Settings, "checked", classmethod(capped))
    monkeypatch.setattr("pyro_eavae.api.launch.joblib.cpu_count", lambda: 1)  # a worker would not see the caps
    monkeypatch.setattr("pyro_eavae.runs.workers.make_all", lambda calls, jobs: make_all(calls, 1))
    return follow


@pytest.mark.filterwarnings("ignore::pyro_eavae.errors.EavaeWarning")  # such as that a model of 20 steps has collapsed
@pytest.mark.parametrize(
    "page", [page for page in PAGES if list(blocks_of(page.read_text(encoding="utf-8")))], ids=lambda page: page.stem
)
def test_a_page_can_be_followed(page, follow, monkeypatch):
    text = page.read_text(encoding="utf-8")
    if page.stem == "uncertainty-in-a-decision":  # its point needs models that have learned something
        monkeypatch.setitem(CAPS, "steps", 200)
        text = text.replace("= 400, 100, 50", "= 100, 30, 30")
    variables, printed = follow(text)
    assert not re.search(r"\b(nan|inf)\b", printed)
    for command in blocks_of(text):
        assert isinstance(command, str) or "--out" not in command or Path(command[command.index("--out") + 1]).exists()
    for metrics in Path().rglob("metrics.csv"):
        assert np.isfinite(pd.read_csv(metrics)["val_loss"]).all()
    if check := getattr(manual_results, page.stem.replace("-", "_"), None):
        check(variables, printed)


def test_no_check_has_lost_its_page():
    checks = {
        name for name, value in vars(manual_results).items() if getattr(value, "__module__", "") == "manual_results"
    }
    assert checks - {"results_in"} <= {page.stem.replace("-", "_") for page in PAGES}


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ("```sh\neavae svi --model gamma-laplace --stpes 5\n```", AssertionError),
        ("```python\nimport pyro_eavae as ea\nea.load_data('photos', patch_count=5)\n```", ea.EavaeError),
    ],
)
def test_a_broken_page_would_be_seen(page, error, follow):
    with pytest.raises(error):
        follow(page)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
