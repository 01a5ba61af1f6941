import importlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import joblib
import pyro.distributions as dist
import pytest
from filelock import FileLock
from helpers import REPOSITORY, same_weights
from torch import nn

import pyro_eavae as ea
from pyro_eavae.runs import workers

pytestmark = pytest.mark.filterwarnings("ignore:The KL of z has no closed form")

SHORT = {"steps": 4, "check_every": 2, "latents": 4, "warm_start": False, "detector": False, "device": "cpu"}
NAMED = {"gamma": {"model": "gamma-laplace"}, "plain": {"model": "vae-laplace"}}


def variants(df=3.0):
    class Heavy(nn.Module):  # a local class, which travels by value as a notebook's does
        def forward(self):
            return dist.StudentT(df)

    return NAMED | {"heavy / own": {"model": "gamma-laplace", "latent_prior": Heavy()}}


def sweep(data, chosen, seeds=2, **options):
    return ea.sweep(data, chosen, seeds=seeds, **SHORT | options)


def assert_same(first, second):
    assert list(first) == list(second)
    for name in first:
        assert all(same_weights(a.vae, b.vae) for a, b in zip(first[name], second[name], strict=True))


def written(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("*/*.safetensors")}


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    with pytest.warns(ea.EavaeWarning, match="no closed form"):  # a run's warnings reach the caller
        return sweep(tiny, variants(), out=tmp_path_factory.mktemp("sweep"))


@pytest.fixture
def out(unbroken):
    return shutil.copytree(unbroken["gamma"][0].path.parent, Path("out"))


def test_each_run_is_what_fit_gives(unbroken, tiny):
    plan = {name: value for name, value in SHORT.items() if name != "latents"}
    alone = ea.fit(ea.build("vae-laplace", tiny, latents=4, seed=1), tiny, seed=1, **plan)
    assert same_weights(ea.load(unbroken["plain"][1].path).vae, alone.vae)
    assert not same_weights(unbroken["plain"][0].vae, alone.vae)
    assert [run.name for run in unbroken["heavy / own"]] == ["heavy / own"] * 2
    assert unbroken["gamma"][0].load_data() is tiny


def test_no_more_workers_start_than_there_are_runs(tiny, monkeypatch):
    asked = []

    def in_this_process(jobs, **options):
        asked.append(jobs)
        return joblib.Parallel(1, **options)

    monkeypatch.setattr("pyro_eavae.runs.workers.Parallel", in_this_process)
    sweep(tiny, NAMED, seeds=2, jobs=1000)
    assert asked == [4]


def test_a_second_call_trains_only_what_is_missing(unbroken, out, tiny):
    before = written(out)
    assert_same(sweep(tiny, variants(), out=out), unbroken)
    more = sweep(tiny, NAMED | {"later": {"model": "gamma-laplace", "seed": 1}}, seeds=[0], out=out)
    assert same_weights(more["later"][0].vae, unbroken["gamma"][1].vae)
    assert {path.parent.name for path, _ in written(out).items() - before.items()} == {"later-seed1"}


@pytest.mark.parametrize(
    "changed",
    [{"gamma": {"model": "gamma-laplace", "learning_rate": 0.1}}, {"heavy / own": variants(4.0)["heavy / own"]}],
)
def test_a_variant_that_changed_is_refused_before_any_training(out, tiny, changed):
    before = written(out)
    with pytest.raises(ea.EavaeError, match="other settings"):
        sweep(tiny, {"new": {"model": "vae-normal"}} | changed, seeds=[7], out=out)
    assert written(out) == before


def test_all_runs_share_the_first_ones_data_although_pictures_are_added(folder):
    shutil.copytree(folder / "class 0", "scans")
    options = {"network": "dense", "out": "out"}
    first = sweep(ea.load_data("scans", size=8), {"gamma": NAMED["gamma"]}, seeds=1, **options)["gamma"][0]
    shutil.copytree(folder / "class 1", "scans/more")
    runs = sweep(ea.load_data("scans", size=8), NAMED, seeds=[1], **options)
    for (run,) in runs.values():
        assert ea.load(run.path).load_data().train[:].equal(first.load_data().train[:])
    with pytest.raises(ea.EavaeError, match="other pictures"):
        sweep(ea.load_data(folder / "class 2", size=8), {"new": NAMED["plain"]}, **options)


def test_long_names_that_differ_only_at_their_ends_get_folders_of_their_own(tiny):
    runs = sweep(tiny, {"x" * 120 + name: its for name, its in NAMED.items()}, seeds=1, out="out")
    assert [ea.load(run.path).settings.architecture.model for (run,) in runs.values()] == [
        "gamma-laplace",
        "vae-laplace",
    ]


def test_a_failure_is_on_record_until_the_run_has_succeeded(tiny):
    with pytest.warns(ea.EavaeWarning, match="failed"):
        sweep(tiny, NAMED | {"plain": {"model": "vae-laplace", "callback": lambda _: 1 / 0}}, seeds=1, out="out")
    assert "ZeroDivisionError" in json.loads(Path("out/failures.json").read_text())["plain-seed0"]
    assert sweep(tiny, NAMED, seeds=1, out="out").failures == {} and not Path("out/failures.json").exists()


def test_a_failure_costs_only_its_own_run(tiny):
    chosen = {"wrong": {"model": "gamma-laplace", "likelihod": "normal"}, "plain": NAMED["plain"]}
    with pytest.warns(ea.EavaeWarning, match="wrong-seed0 failed.*likelihod"):
        runs = sweep(tiny, chosen, seeds=1)
    assert list(runs) == ["plain"] and runs["plain"][0].path is None and not list(Path().iterdir())
    with pytest.warns(ea.EavaeWarning), pytest.raises(ea.EavaeError, match="Unknown model"):
        sweep(tiny, {"wrong": {"model": "gamma"}})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chosen": ["gamma-laplace"]}, "each name its options"),
        ({"chosen": {"a b": NAMED["gamma"], "A/b": NAMED["plain"]}}, "share a folder"),
        ({"chosen": {"a": {"model": "vae-normal", "out": "here"}}}, "cannot set out"),
        ({"chosen": NAMED, "seeds": 0}, "seeds"),
        ({"chosen": NAMED, "jobs": 0}, "jobs"),
    ],
)
def test_wrong_calls(tiny, options, words):
    with pytest.raises(ValueError, match=words):
        sweep(tiny, **options)


@pytest.mark.slow
def test_workers_give_the_same_runs_although_one_dies(unbroken, tiny):
    mark = Path("died").absolute()

    def die_once(_):
        if not mark.exists():
            mark.touch()
            os._exit(1)

    assert_same(sweep(tiny, variants(), jobs=2, callback=die_once, out="out"), unbroken)
    assert mark.exists()
    assert_same(sweep(tiny, variants(), out="out"), unbroken)  # a worker describes a user's part as its parent does


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_runs(unbroken, tiny):
    distributed = pytest.importorskip("dask.distributed")
    cluster = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    mark = Path("pid").absolute()
    with distributed.Client(**cluster), joblib.parallel_config(backend="dask"):
        runs = sweep(
            tiny,
            variants(),
            out="out",
            callback=lambda _: mark.write_text(str(os.getpid())),
        )
    assert_same(runs, unbroken)
    assert Path("pid").read_text() != str(os.getpid())


@pytest.mark.slow
def test_a_cluster_is_waited_for_and_a_call_that_kills_its_workers_costs_only_itself():
    distributed = pytest.importorskip("dask.distributed")
    team = secrets.token_hex(4)

    def note(path):
        time.sleep(0.5)
        path.write_text(f"{os.getpid()} {workers.worker_number(team)[0]}")

    def noted(pattern):
        return [tuple(map(int, path.read_text().split())) for path in Path().glob(pattern)]

    def calls(prefix, count):
        return {f"{prefix}{n}": partial(note, Path(f"{prefix}{n}").absolute()) for n in range(count)}

    patient = {"distributed.scheduler.allowed-failures": 0, "distributed.deploy.lost-worker-timeout": "300s"}
    settings = {"n_workers": 0, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        pytest.importorskip("dask").config.set(patient),
        distributed.Client(**settings) as client,
        joblib.parallel_config(backend="dask", wait_for_workers_timeout=0.1),
    ):
        threading.Timer(0.5, client.cluster.scale, [1]).start()
        outcomes = list(workers.make_all({"killer": lambda: (time.sleep(1), os._exit(1))} | calls("a", 2), None))
        assert {each.name: str(each.error) for each in outcomes if each.error} == {"killer": workers.DIED}
        assert len(noted("a*")) == 2 and os.getpid() not in dict(noted("a*"))
        client.cluster.scale(2)
        client.wait_for_workers(2)
        list(workers.make_all(calls("b", 6), None))
    assert sorted(dict(noted("b*")).values()) == [0, 1]  # these choose the workers' GPUs


def test_a_cluster_that_has_lost_its_workers_for_good_is_not_waited_for(monkeypatch):
    pytest.importorskip("dask.distributed")
    client = Mock(cluster=Mock(requested=set()), nthreads=Mock(side_effect=[{}, {}, {"a worker": 1}, {}]))
    client.submit().done.return_value = False
    monkeypatch.setattr(workers, "get_active_backend", lambda: (Mock(client=client), -1))
    monkeypatch.setattr(workers, "SECONDS_WITHOUT_WORKERS", 0)
    with pytest.raises(ea.EavaeError, match="lost its workers"):
        list(workers.make_all({"a": print}, None))
    assert client.nthreads.call_count == 4


@pytest.mark.slow
def test_workers_run_a_module_as_it_is_after_a_reload(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    for word in ("old", "newer"):
        Path("edited.py").write_text(f"def write(path):\n    path.write_text({word!r})\n")
        module = importlib.reload(importlib.import_module("edited"))
        list(workers.make_all({name: partial(module.write, tmp_path / name) for name in "ab"}, 2))
        assert Path("a").read_text() == Path("b").read_text() == word


STALLING_SWEEP = f"""
import pathlib, signal, time
import pyro_eavae as ea

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
stall = lambda _: (pathlib.Path("stalled").touch(), time.sleep(300))
data = ea.load_data("photos", size=6, patch_count=1000)
ea.sweep(data, {{"gamma": {NAMED["gamma"]}}}, seeds=1, jobs=2, out="out", callback=stall, **{SHORT})
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
def test_no_worker_outlives_a_stopped_sweep(unbroken, tiny, stop):
    process = subprocess.Popen(
        [sys.executable, "-c", STALLING_SWEEP],
        env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
        stderr=subprocess.DEVNULL,
    )
    while process.poll() is None and not Path("stalled").exists():
        time.sleep(0.05)
    process.send_signal(getattr(signal, stop))
    assert process.wait(60) == -getattr(signal, stop)
    with FileLock("out/gamma-seed0/.lock", timeout=30):  # a worker that lived on would hold it
        assert Path("out/gamma-seed0/checkpoint.safetensors").exists()
    assert_same(sweep(tiny, {"gamma": NAMED["gamma"]}, seeds=1, out="out"), {"gamma": unbroken["gamma"][:1]})


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
def test_no_worker_outlives_a_parent_that_is_stopped_while_they_start(stop):
    program = f"""
import functools, os, signal, time
from pyro_eavae.runs import workers

signal.signal(signal.SIGINT, signal.default_int_handler)
with workers.started({{"long": functools.partial(time.sleep, 100)}}, jobs=2):
    os.kill(os.getpid(), signal.{stop})
    time.sleep(100)
"""
    # The workers hold the pipes too, so this returns only once they have ended.
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60, cwd=REPOSITORY)
    assert ended.returncode == -getattr(signal, stop)


def test_the_record_of_failures_names_no_folder_of_this_machine(tiny):
    with pytest.warns(ea.EavaeWarning, match="failed"):
        sweep(tiny, NAMED | {"plain": {"init": "nowhere"}}, seeds=1, out="out")
    assert json.loads(Path("out/failures.json").read_text())["plain-seed0"].startswith("nowhere is not")
