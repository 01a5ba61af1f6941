"""How to know each kind of file that a command writes, as this release and every earlier one wrote it."""

import glob
import json
import math
import re
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from pyro_eavae.outputs import Kind, end_of, holds_run, is_replaceable, start_of
from pyro_eavae.report.mosaic import GAP_COLOUR, LEAST_WIDTH, MARK

PAGE_FILE, RESULTS_FILE, FIGURES_FOLDER = "report.html", "results.json", "figures"
ENCODING_VARIABLES = {"path", "error", "z_mean", "z_std", "s_mean", "s_std"}
FIRST_RUN_REPORT = ["contrast", "filters", "scale"]  # the experiments of `svi` in release 1.0, which left no mark


def csv_header(file: Path) -> list[str]:
    with file.open(encoding="utf-8", errors="replace") as stream:
        return stream.readline(2**24).rstrip("\n").split(",")


def holds_run_report(folder: Path) -> bool:
    """Whether the report in this folder is the one that training wrote for the run beside it."""
    if not holds_run(folder) or not (folder / RESULTS_FILE).is_file():
        return False
    try:
        results = json.loads((folder / RESULTS_FILE).read_bytes())
        return results.get("is_run_report", results.get("experiments") == FIRST_RUN_REPORT)
    except (ValueError, AttributeError):
        return False


def remove_run_report(folder: Path) -> None:
    """Delete what training wrote about the run in this folder, and nothing else."""
    if not holds_run_report(folder):
        return
    for section in json.loads((folder / RESULTS_FILE).read_bytes()).get("results", []):
        for figure in (folder / FIGURES_FOLDER).glob(f"{glob.escape(section)}-*[0-9].svg"):
            if is_replaceable(figure, FIGURE):
                figure.unlink()
    for name, kind in ((PAGE_FILE, REPORT_PAGE), (RESULTS_FILE, RESULTS)):
        if is_replaceable(folder / name, kind):
            (folder / name).unlink(missing_ok=True)


def _is_page(file: Path) -> bool:
    return b"<footer>Made by pyro-eavae " in end_of(file)


def _is_lone_page(file: Path) -> bool:
    is_of_report = file.name.lower() == PAGE_FILE and (file.parent / RESULTS_FILE).exists()
    return _is_page(file) and not is_of_report


def _is_results(file: Path) -> bool:
    if not start_of(file).startswith(b'{\n "title": '):
        return False
    return json.loads(file.read_bytes()).keys() >= {"title", "summary", "skipped", "results"}


def _is_figure(file: Path) -> bool:
    """Release 1.0 left no mark, but it did leave out the date, which Matplotlib otherwise writes."""
    start = start_of(file)
    if b"<dc:title>pyro-eavae</dc:title>" in start:
        return True
    is_undated = b"<dc:title>Matplotlib" in start and b"<dc:date>" not in start
    return is_undated and _is_page(file.parent.parent / PAGE_FILE)


def _netcdf_names(file: Path) -> set[str]:
    import h5py  # slow to import

    names: set[str] = set()
    with h5py.File(file, "r") as content:
        content.visit(names.add)
    return names


def _is_draws(file: Path) -> bool:
    names = _netcdf_names(file)
    is_audit = names >= {"verdict", "r_hat", "converged"}
    return is_audit or names >= {"posterior/z", "posterior/image", "observed_data/x"}


def _is_encodings(file: Path) -> bool:
    if file.suffix.lower() == ".nc":
        return _netcdf_names(file) >= ENCODING_VARIABLES
    if file.suffix.lower() == ".npz":
        with zipfile.ZipFile(file) as archive:
            return {name.removesuffix(".npy") for name in archive.namelist()} >= ENCODING_VARIABLES
    header = csv_header(file)
    ends_as_written = re.fullmatch(r"\w+_\d+", header[-1]) is not None  # and not with a column of the user's
    return ends_as_written and {re.sub(r"_\d+$", "", name) for name in header} >= ENCODING_VARIABLES


def _is_samples(file: Path) -> bool:
    with Image.open(file, formats=["PNG"]) as image:
        if image.info or image.mode != "RGB":
            return image.info.get("Software") == MARK
        return _is_unmarked_grid(np.asarray(image))


def _is_unmarked_grid(pixels: np.ndarray) -> bool:
    """Release 1.0 left no mark. It wrote tiles between white lines, enlarged by the least factor that filled 512."""
    height, width, _ = pixels.shape
    for zoom in range(1, LEAST_WIDTH // 2):
        if width % zoom or height % zoom or zoom != math.ceil(LEAST_WIDTH / (width // zoom)):
            continue
        grid = pixels[::zoom, ::zoom]
        if not np.array_equal(grid.repeat(zoom, 0).repeat(zoom, 1), pixels) or (grid == grid[0, 0]).all():
            continue
        is_line = (grid == GAP_COLOUR).all((0, 2))
        periods = [period for period in range(4, len(is_line)) if (len(is_line) + 1) % period == 0]
        if any(is_line[period - 1 :: period].all() and not is_line[0] for period in periods):
            return True
    return False


REPORT_PAGE = Kind("a report", _is_page)
PAGE = Kind("a single page", _is_lone_page)
RESULTS = Kind("a report's results", _is_results)
FIGURE = Kind("a report's figure", _is_figure)
DRAWS = Kind("a report's NetCDF file", _is_draws)
ENCODINGS = Kind("a file of encodings", _is_encodings)
SAMPLES = Kind("a grid of samples", _is_samples)
