"""The notebooks and the manual's Python run as written, at a small size."""

import re
import runpy
import shutil

import nbclient
import nbformat
import pyro
import pytest
from helpers import REPOSITORY, SHORT_LOOPS, same_weights

import pyro_eavae as ea

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")), REPOSITORY / "data" / "README.md"]
SNIPPETS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S) for page in PAGES[:-1]
}
LARGEST_NOTEBOOK = 2**20  # bytes: code hosts give up on much more
SMALL = f"""
from functools import partial
from unittest.mock import patch
import torch, pyro_eavae as ea
torch.set_num_threads(1)
SIZE, STEPS, SEEDS, IMAGES, DRAWS, FILES = 5, 20, 2, 5, 8, 120
ea.load_data = partial(ea.load_data, patch_count=500)
ea.ppc = partial(ea.ppc, temperatures=2)
for name, value in {SHORT_LOOPS}.items():
    patch("pyro_eavae." + name, value).start()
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


@pytest.mark.filterwarnings("ignore:.*no closed form")
@pytest.mark.parametrize("page", [name for name, snippets in SNIPPETS.items() if snippets])
@pytest.mark.usefixtures("no_figures", "short_loops")
def test_snippets(page, own_run, folder, monkeypatch):
    small = {
        "load_data": {"size": 5, "patch_count": 500},
        "fit": {"steps": 20},
        "audit": {"images": 5, "draws": 8, "nuts_images": 0},
        "restore": {"steps": 20},
        "ppc": {"images": 4, "temperatures": 2},
    }
    for name, options in small.items():
        real = getattr(ea, name)
        monkeypatch.setitem(vars(ea), name, lambda *a, real=real, options=options, **k: real(*a, **k | options))
    shutil.copytree(own_run.path, "runs/chest")
    shutil.copytree(folder / "class 0", "incoming")
    names = {}
    exec("\n".join(SNIPPETS[page]), names)
    assert any(isinstance(value, ea.Run) for value in names.values())


def test_the_reference_is_that_of_the_docstrings():
    script = runpy.run_path(str(REPOSITORY / "docs" / "make_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"](), "run docs/make_reference.py"


def test_the_autoguide_recipe_trains_no_weight_of_the_model(own_run):
    (recipe,) = (snippet for snippet in SNIPPETS["python.md"] if "AutoNormal" in snippet)
    vae = ea.load(own_run.path).vae
    names = {"vae": vae, "x": own_run.load_data().test, "pyro": pyro, "SVI": pyro.infer.SVI}
    with pyro.get_param_store().scope():
        exec(recipe.replace("200", "5"), names)
    assert same_weights(vae, own_run.vae)
    assert not names["auto"].median()["z"].equal(names["start"].z_mean)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
