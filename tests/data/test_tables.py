"""Tables as researchers hold them: their columns, their index, and their splits."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from example_tables import COUNTS, MEASURED, ROLES, ROWS, TABLE, joined, same, sizes, train

import pyro_eavae as ea
from pyro_eavae.data.dataset import SPLITS

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return ea.load(train(ea.load_data(TABLE, **ROLES), out=tmp_path_factory.mktemp("table") / "run").path)


def test_columns_take_their_roles_and_rows_keep_their_index():
    data = ea.load_data(TABLE, **ROLES)
    assert (data.columns, data.class_names, sizes(data)) == (MEASURED, ("ill", "well"), [140, 20, 40])
    for split in SPLITS:
        rows = TABLE.loc[data.index[split]]
        assert getattr(data, split).numpy() == pytest.approx(rows[MEASURED].to_numpy())
        assert data.covariates[split].tolist() == pd.get_dummies(rows["site"]).join(rows["age"]).values.tolist()
        assert [data.class_names[number] for number in data.labels[split]] == rows["outcome"].tolist()
        assert rows["patient"].nunique() == len(data.groups_of(split).unique()) == len(rows) / 5


def test_text_that_nobody_named_is_left_out_in_one_line(caplog):
    assert ea.load_data(TABLE, ignore="age").columns == MEASURED
    (line,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert line.endswith("the columns site, patient, outcome.")


def test_neither_units_nor_roles_move_the_splits():
    usual = ea.load_data(TABLE).index["test"]
    assert ea.load_data(TABLE.assign(weight=1000 * TABLE["weight"] + 5)).index["test"].equals(usual)
    assert ea.load_data(TABLE, covariates="site", labels="outcome").index["test"].equals(usual)


def test_three_dataframes_are_matched_by_name():
    frames = TABLE[:140], TABLE[140:160].iloc[:, ::-1], TABLE[160:]
    data = ea.Data(*frames, covariates={split: frame["site"] for split, frame in zip(SPLITS, frames)})
    assert joined(data).numpy() == pytest.approx(TABLE[[*MEASURED, "age"]].to_numpy())
    assert data.covariates["val"].tolist() == pd.Categorical(TABLE["site"]).codes[140:160].tolist()


FORMS = {
    "Int64": lambda x: pd.DataFrame(x).astype("Int64"),
    "objects": lambda x: pd.DataFrame(x).astype(object),
    "uint64": lambda x: x.astype("u8"),
    "half": lambda x: x.astype("f2"),
    "long double": lambda x: x.astype(np.longdouble),
    "Fortran": np.asfortranarray,
    "lists": np.ndarray.tolist,
    "tensor": torch.tensor,
    "records": lambda x: pd.DataFrame(x).to_records(index=False),
    "sparse tensor": lambda x: torch.tensor(x).to_sparse(),
    "csr": scipy.sparse.csr_matrix,
    "coo": scipy.sparse.coo_array,
    "sparse frame": lambda x: pd.DataFrame.sparse.from_spmatrix(scipy.sparse.csr_array(x)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_data(form):
    data, usual = ea.load_data(FORMS[form](COUNTS)), ea.load_data(COUNTS)
    assert same(joined(data), joined(usual))
    assert data.split_record == usual.split_record
    assert torch.is_tensor(data.train) == (form not in ("csr", "coo"))


def test_a_sparse_matrix_takes_its_roles_as_values_and_can_be_saved():
    matrix, cells = scipy.sparse.csr_array(COUNTS), TABLE
    data = ea.load_data(matrix, covariates=cells[["site"]], labels=cells["outcome"], group_by=cells["patient"])
    assert data.labels["test"].equal(ea.load_data(TABLE, **ROLES).labels["test"])
    scipy.sparse.save_npz("counts.npz", matrix)
    assert same(joined(ea.load_data("counts.npz")), joined(ea.load_data(COUNTS)))


def test_a_column_that_is_given_by_its_values_is_not_modelled_too():
    assert ea.load_data(TABLE, covariates=TABLE[["age"]]).columns == MEASURED
    frames = dict(zip(SPLITS, (TABLE[:140], TABLE[140:160], TABLE[160:])))
    for role in ("covariates", "labels"):
        assert ea.Data(**frames, **{role: {split: frame["age"] for split, frame in frames.items()}}).columns == MEASURED


def test_columns_may_be_called_by_numbers():
    table = pd.DataFrame(COUNTS)
    for options in ({"labels": table[0]}, {"labels": 0}, {"covariates": 0}, {"ignore": 0}):
        assert ea.load_data(table, **options).columns == list(map(str, range(1, 30)))
    assert len(ea.load_data(table, labels=pd.Series(ROWS % 2)).columns) == 30


def test_numbers_that_are_stored_as_objects_are_no_classes():
    assert ea.load_data(TABLE.astype(object), **ROLES).schema == ea.load_data(TABLE, **ROLES).schema


@pytest.mark.parametrize("names", [{"index": ROWS[::-1]}, {"id": ROWS[::-1]}, {"sample": TABLE.index}])
def test_the_index_finds_the_rows_in_the_dataframe_whatever_its_first_column(names):
    table = pd.DataFrame(names).join(TABLE.reset_index(drop=True))
    data = ea.load_data(table)
    assert data.test.numpy() == pytest.approx(table.loc[data.index["test"], data.columns].to_numpy())


def test_an_index_with_repeats_brings_no_rows_of_other_splits():
    table = TABLE.set_axis(ROWS % 70)
    data = ea.load_data(table)
    with pytest.raises(KeyError):
        table.loc[data.index["test"]]
    rows = table.iloc[data.index["test"].get_level_values(1)]
    assert data.test.numpy() == pytest.approx(rows[data.columns].to_numpy())


def test_a_multiindex_is_kept_and_can_be_exported():
    table = TABLE.set_index([ROWS // 3, ROWS % 3])
    data = ea.load_data(table)
    run = ea.load(train(data, out="run", keep_data=True, detector=False).path)
    assert run.load_data().index["test"].equals(data.index["test"])
    ea.encode(run, table[:2], refine=False).to_netcdf("codes.nc", engine="h5netcdf")


def test_what_comes_beside_a_table_in_another_order_is_refused(run):
    rows, other = TABLE[:20], TABLE[:20].sort_index()
    frames = dict(zip(SPLITS, (TABLE[:140], TABLE[140:160], TABLE[160:])))
    for call in (
        lambda: run.vae.posterior(rows, covariates=other),
        lambda: run.vae.impute(rows, other.notna()),
        lambda: ea.score(run, rows, 0.5, covariates=other),
        lambda: ea.encode(run, rows, covariates=other),
        lambda: ea.Data(**frames, labels={split: frame["site"][::-1] for split, frame in frames.items()}),
    ):
        with pytest.raises(ea.EavaeError, match="the same index"):
            call()
    with pytest.raises(ea.EavaeError, match="one entry for each"):
        ea.Data(**frames, labels=dict.fromkeys(SPLITS, ROWS[:5]))


def test_a_missing_class_is_a_class_of_a_covariate_and_no_label():
    table = TABLE.assign(site=TABLE["site"].where(TABLE["site"] != "north"))
    data = ea.load_data(table, covariates="site", labels="site")
    assert (data.class_names, data.schema.covariates[0].classes) == (("south", "west"), ("south", "west", "(none)"))
    sites = TABLE.loc[data.index["test"], "site"]
    assert data.labels["test"].tolist() == sites.map({"north": -1, "south": 0, "west": 1}).tolist()
    assert data.covariates["test"].tolist() == sites.map({"north": 2, "south": 0, "west": 1}).tolist()


def test_rows_without_a_value_are_left_out(caplog):
    assert same(joined(ea.load_data(np.insert(1.0 * COUNTS, [5, 90], np.nan, 0))), joined(ea.load_data(COUNTS)))
    assert "2 rows hold no value" in caplog.text


def test_rows_that_a_run_trained_on_stay_in_training_when_the_file_grows():
    TABLE[:150].to_csv("a.csv")
    first = train(ea.load_data("a.csv"), out="run", detector=False)
    trained = first.load_data().index["train"]
    TABLE.to_csv("a.csv")
    assert ea.load("run").load_data().index["train"].equals(trained)
    with pytest.warns(ea.EavaeWarning, match="split again"):
        data = train(ea.load_data("a.csv"), first.vae, detector=False).load_data()
    assert sum(sizes(data)) == 200
    assert trained.isin(data.index["train"]).all()


def test_ratings_that_a_run_trained_on_are_known_by_their_order():
    ratings = pd.DataFrame(honest_repeats("ratings")).add_prefix("question ")
    ratings[:1500].to_csv("a.csv")
    ratings.to_csv("b.csv")
    first = train(ea.load_data("a.csv"), detector=False)
    with pytest.warns(ea.EavaeWarning, match="split again"):
        data = train(ea.load_data("b.csv"), first.vae, detector=False).load_data()
    assert len(data.test) > 100
    assert not data.index["test"].isin(first.load_data().index["train"]).any()


def test_ratings_in_memory_are_refused_if_they_hold_out_what_a_run_trained_on():
    ratings = pd.DataFrame(honest_repeats("ratings"))
    first = train(ea.load_data(ratings[:1000]), detector=False)
    for clean in (ratings[:1000], ratings[1000:]):
        assert len(train(ea.load_data(clean), first.vae, detector=False).load_data().test) == 200
    with pytest.raises(ea.EavaeError, match="than chance explains"):
        train(ea.load_data(ratings[:1100].sample(frac=1, random_state=0)), first.vae, detector=False)


@pytest.mark.parametrize("group_by", [None, "person"])
@pytest.mark.parametrize("count", [1500, 2000])
@pytest.mark.filterwarnings("ignore:.*split again")
def test_a_run_that_went_on_with_ratings_finds_its_very_rows_again(count, group_by):
    ratings = pd.DataFrame(honest_repeats("ratings")).add_prefix("question ")
    ratings["person"] = [f"p{row // 20}" for row in range(2000)]
    ratings[:count].to_csv("a.csv")
    ratings.to_csv("b.csv")
    first = train(ea.load_data("a.csv", group_by=group_by), detector=False)
    data = train(ea.load_data("b.csv", group_by=group_by), first.vae, out="run", detector=False).load_data()
    assert ea.load("run").load_data().index["test"].equals(data.index["test"])


def test_no_patient_that_a_run_trained_on_is_held_out_of_a_dataframe():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(1300, 4))).assign(patient=np.arange(1300) % 100)
    first = train(ea.load_data(table[:1000], group_by="patient"), detector=False)
    trained = table["patient"][first.load_data().index["train"]]
    later = ea.load_data(table[table["patient"] > 7], group_by="patient")
    assert table["patient"][later.index["test"]].isin(trained).any()
    with pytest.warns(ea.EavaeWarning, match="in a group with"):
        data = train(later, first.vae, detector=False).load_data()
    assert not table["patient"][data.index["test"]].isin(trained).any()


def test_dummies_are_numbers():
    dummies = pd.get_dummies(TABLE["site"])
    data = ea.load_data(TABLE[MEASURED].join(dummies), covariates=["north", "south"])
    assert data.columns == [*MEASURED, "west"]
    assert data.covariates["test"].tolist() == dummies.loc[data.index["test"], ["north", "south"]].values.tolist()


@pytest.mark.parametrize("form", ["nan", "masked", "Int64"])
def test_missing_values_become_the_mask(form):
    hidden = np.random.default_rng(1).random(COUNTS.shape) < 0.2
    with_nan = np.where(hidden, np.nan, COUNTS)
    table = {
        "nan": with_nan,
        "masked": np.ma.array(COUNTS, mask=hidden),
        "Int64": pd.DataFrame(with_nan, dtype="Int64"),
    }
    data = ea.load_data(table[form])
    batch, rows = data.observations("test"), data.index["test"]
    assert batch.mask.tolist() == (~hidden[rows]).tolist()
    assert batch.values[batch.mask].tolist() == COUNTS[rows][~hidden[rows]].tolist()
    assert ea.load_data(COUNTS).observations("test").mask is None


def test_two_columns_of_integers_are_two_sets_of_classes():
    classes = np.column_stack([ROWS % 3, 1 + ROWS % 2])
    data = ea.load_data(COUNTS, covariates=classes)
    rows = data.index["test"]
    assert data.covariates["test"].tolist() == np.hstack([np.eye(3)[rows % 3], np.eye(2)[rows % 2]]).tolist()
    vae = ea.build("lognormal-normal", data, latents=3)
    assert vae.queries.observations(COUNTS[rows], covariates=classes[rows]).covariates.equal(data.covariates["test"])


def test_classes_called_1_and_2_are_not_taken_for_the_second_and_third():
    data = ea.load_data(TABLE[MEASURED].assign(arm=pd.Categorical(1 + ROWS % 3)), covariates="arm")
    assert data.schema.covariates_of(torch.tensor([1, 2])).tolist() == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("role", ["column", "covariate"])
def test_timestamps_stay_apart(role):
    table = TABLE[MEASURED].assign(time=1.7e9 + 0.1 * ROWS)
    data = ea.load_data(table, covariates="time" if role == "covariate" else None)
    vae, rows = ea.build("lognormal-normal", data, latents=3), table.loc[data.index["test"]]
    for batch in (data.observations("test"), vae.queries.observations(rows)):
        times = (batch.values if role == "column" else batch.covariates)[:, -1]
        assert times.diff().numpy() == pytest.approx(rows["time"].diff()[1:], abs=1e-4)
    again = vae.queries.observations(data.test, **data.observations("test").keywords)
    assert again.values.equal(batch.values) and again.keywords.keys() == batch.keywords.keys()
    if role == "column":
        assert vae.impute(rows, count=2)[0, :, -1].numpy() == pytest.approx(rows["time"], abs=1e-4, rel=0)


def test_every_verb_finds_columns_and_covariates_by_name(run):
    rows, shuffled = TABLE[:20], TABLE[:20].iloc[:, ::-1]
    shuffled.to_csv("new.csv")
    by_hand = run.vae.posterior(rows[MEASURED].to_numpy(), covariates=rows[["age", "site"]], refine=False).z_mean
    assert run.vae.posterior(shuffled, refine=False).z_mean.equal(by_hand)
    for inputs in (shuffled, "new.csv"):
        assert ea.encode(run, inputs, refine=False)["z_mean"].values == pytest.approx(by_hand.numpy(), abs=1e-5)
    scores = ea.score(run, shuffled, 0.5)
    assert scores["outlier_score"].tolist() == ea.score(run, rows, 0.5)["outlier_score"].tolist()
    assert scores.index.equals(rows.index)


@pytest.mark.parametrize("shape", [(), (1,), (20,)])
@pytest.mark.parametrize("has_other_columns", [False, True])
@pytest.mark.parametrize("covers_all", [False, True])
def test_a_mask_goes_with_the_columns_of_its_dataframe(run, shape, has_other_columns, covers_all):
    rows = (TABLE if has_other_columns else TABLE[MEASURED])[:20].iloc[:, ::-1]
    columns = rows.columns if covers_all else rows.columns[rows.columns.isin(MEASURED)]
    mask = np.broadcast_to(columns != "height", (*shape, len(columns)))
    batch = run.vae.queries.observations(rows, mask, TABLE[:20])
    assert batch.mask.tolist() == [[name != "height" for name in MEASURED]] * 20


def test_a_dict_of_columns_is_a_table(run):
    rows, mask = TABLE[:20], np.broadcast_to(TABLE.columns != "pulse", (20, 8))
    expected = run.vae.posterior(rows, mask=mask, refine=False).z_mean
    assert run.vae.posterior(rows.to_dict("list"), mask=mask, refine=False).z_mean.equal(expected)
    assert ea.load_data(TABLE.to_dict("list"), ignore="age").columns == MEASURED
    with pytest.raises(ea.EavaeError, match="must be a table"):
        run.vae.posterior(rows.iloc[0].to_dict(), mask=mask)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (TABLE.drop(columns="pulse"), "lacks the column pulse"),
        (TABLE.drop(columns="age"), "lacks the covariate age"),
        (TABLE.assign(site="east"), "class 'east' of the covariate 'site'"),
        (TABLE.assign(pulse="fast"), "'pulse' has 'fast'"),
        (TABLE.assign(age=np.nan), "'age'"),
        (TABLE.iloc[0], "A Series is one column"),
    ],
)
def test_a_table_that_does_not_suit_the_model_says_why(run, table, words):
    for verb in (run.vae.posterior, lambda x: ea.score(run, x, 0.5)):
        with pytest.raises(ea.EavaeError, match=words):
            verb(table[:3])


def test_further_training_matches_columns_and_classes_by_name(run):
    other = TABLE[TABLE["site"] != "north"].iloc[:, ::-1].assign(weight=lambda table: table["weight"] + 0.001)
    data = train(ea.load_data(other, **ROLES), run.vae, detector=False).load_data()
    rows = other.loc[data.index["test"]]
    assert data.columns == MEASURED
    assert data.test.numpy() == pytest.approx(rows[MEASURED].to_numpy())
    assert data.covariates["test"][:, 1].tolist() == (rows["site"] == "south").tolist()


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (TABLE, {"labels": "kind"}, "lacks the column kind"),
        (TABLE, {"labels": TABLE["site"][::-1]}, "the same index"),
        (TABLE, {"covariates": "patient", "group_by": "patient"}, "every class"),
        (TABLE[["site"]], {}, "no column of numbers"),
        (TABLE[["age", "age"]], {}, "Several columns are called 'age'"),
        (TABLE.assign(pulse=np.inf), {}, "row visit 0, column pulse"),
        (COUNTS * 1j, {}, "real numbers"),
        (COUNTS.reshape(200, 1, 5, 6), {}, "Give images to Data"),
    ],
)
def test_a_table_that_cannot_work_says_why(table, options, words):
    with pytest.raises(ea.EavaeError, match=words):
        ea.load_data(table, **options)


@pytest.mark.parametrize("rescale", [np.array, lambda x: (x - x.mean(0)) / x.std(0)])
@pytest.mark.parametrize(("rate", "is_shuffled"), [(20, True), (0.05, False)])
def test_a_table_three_times_over_is_one_table(rescale, rate, is_shuffled):
    random = np.random.default_rng(0)
    once = rescale(random.poisson(rate, (400, 30)))
    np.save("thrice.npy", np.vstack([once, *[random.permutation(once) if is_shuffled else once] * 2]))
    with pytest.warns(ea.EavaeWarning, match="800 rows are copies"):
        assert same(joined(ea.load_data("thrice.npy")), joined(ea.load_data(once)))


def honest_repeats(kind):
    random = np.random.default_rng(0)
    trait = random.normal(size=(2000, 1))
    if kind == "silence":
        return random.normal(size=(2000, 40)) * (trait > -0.5)
    if kind == "rounded":
        return random.normal(size=(2000, 3)).round(1)
    if kind == "ratings":  # the answers agree, so rows repeat far more often than independent columns would
        return (3 + 1.2 * trait + 0.4 * random.normal(size=(2000, 10))).round().clip(1, 5)
    return random.poisson(0.1 * np.exp(trait), (2000, 20))


@pytest.mark.parametrize("kind", ["counts", "ratings", "rounded", "silence"])
@pytest.mark.parametrize("rescale", [np.array, np.arcsinh, lambda x: (x - x.mean(0)) / x.std(0)])
def test_rows_that_repeat_by_chance_stay(kind, rescale):
    x = rescale(honest_repeats(kind))
    assert len(np.unique(x, axis=0)) < 1970
    assert sizes(ea.load_data(x)) == sizes(ea.Data(x[:1400], x[1400:1600], x[1600:])) == [1400, 200, 400]


def test_arviz_knows_the_columns_by_name(run):
    observed = ea.to_arviz(run.vae, TABLE[:3].iloc[:, ::-1], draws=2, refine=False).observed_data["x"]
    assert observed.sel(dimension="height").values == pytest.approx(TABLE["height"][:3].to_numpy())


def test_a_sparse_matrix_has_no_columns_to_name():
    with pytest.raises(ea.EavaeError, match="no columns to name"):
        ea.load_data(scipy.sparse.csr_array(np.eye(40)), ignore="3")
