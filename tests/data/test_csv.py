"""A table is the same however it was saved as a CSV file, or else the message names the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from example_tables import COUNTS, MEASURED, ROLES, ROWS, TABLE, joined, same, train

import pyro_eavae as ea

pytestmark = pytest.mark.usefixtures("no_figures")

PLAIN = TABLE.to_csv(index=False)
LINES = PLAIN.splitlines()
SAVED = {
    "with pandas's index.csv": TABLE.reset_index(drop=True).to_csv(),
    "with row names.csv": TABLE.to_csv(),
    "with ids.csv": TABLE.set_index(pd.Index(ROWS + 7, name="ID")).to_csv(),
    "with row numbers.csv": TABLE.set_index(pd.Index(ROWS + 1, name="No.")).to_csv(),
    "a stray space.csv": PLAIN.replace("north", "north ", 1),
    "semicolons.csv": TABLE.to_csv(index=False, sep=";"),
    "bars.csv": TABLE.to_csv(index=False, sep="|"),
    "saved twice.csv": TABLE.reset_index(drop=True).rename_axis("Unnamed: 0").reset_index().to_csv(),
    "tabs.tsv": TABLE.to_csv(index=False, sep="\t"),
    "tabs.txt": TABLE.to_csv(index=False, sep="\t"),
    "byte-order mark.CSV": "\ufeff" + PLAIN,
    "windows.csv": PLAIN.replace("\n", "\r\n"),
    "spaces.csv": PLAIN.replace(",", ", "),
    "trailing commas.csv": PLAIN.replace("\n", ",\n"),
    "trailing commas below the header.csv": ",\n".join(LINES).replace(",\n", "\n", 1) + ",\n",
    "empty rows.csv": "\n".join([*LINES[:50], "", ",,,,,,,", *LINES[50:], ",,,,,,,", ""]),
}
UNCLEAR = {
    "decimal commas": (TABLE.to_csv(index=False, sep=";", decimal=","), "'height'.*'1,713'.*decimal point"),
    "quoted decimal commas": (TABLE.to_csv(index=False, decimal=","), "'height'.*decimal point"),
    "bare decimal commas": (PLAIN.replace(".", ","), "decimal point"),
    "thousands": (TABLE.assign(steps=TABLE["steps"].map("{:,}".format)).to_csv(), "'steps'.*thousands"),
    "a word for missing": (PLAIN.replace("1.713", "n.d."), "'height'.*'n.d.' in row 0"),
    "title": ("Visits, 2024\n" + PLAIN, "title"),
    "padded title": ("Visits,,,,,,,\n" + PLAIN, "title"),
    "title with semicolons": ("Visits\n" + PLAIN.replace(",", ";"), "title"),
    "totals": (pd.concat([TABLE, TABLE[MEASURED].sum().to_frame("Total").T]).to_csv(), "totals"),
    "no header": (TABLE.to_csv(index=False, header=False), "no header"),
    "a rising first row": (
        TABLE[["height", "pulse", "steps"]].to_csv(index=False, header=False),
        "no header",
    ),
    "row names without a header": (TABLE.to_csv(index_label=False), "row names"),
    "spaces between the columns": (TABLE.to_csv(index=False, sep=" "), "commas, semicolons or tabs"),
    "empty": ("", "cannot be read"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_is_the_same_however_it_was_saved(name):
    Path(name).write_bytes(SAVED[name].encode())
    data, usual = ea.load_data(name, **ROLES), ea.load_data(TABLE, **ROLES)
    assert (data.columns, data.schema, data.class_names) == (MEASURED, usual.schema, usual.class_names)
    assert same(joined(data), joined(usual))
    assert data.covariates["test"].equal(usual.covariates["test"])
    assert data.index["test"].equals(usual.index["test"]) == ("row names" in name)


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_file_gets_a_message_that_names_the_cause(name):
    Path("a.csv").write_text(UNCLEAR[name][0])
    with pytest.raises(ea.EavaeError, match=UNCLEAR[name][1]):
        ea.load_data("a.csv")


@pytest.mark.parametrize("names", [range(30), range(4000, 3970, -1), np.geomspace(400, 700, 30).round(1)])
def test_a_header_may_be_numbers_in_order(names):
    pd.DataFrame(COUNTS, columns=names).to_csv("a.csv", index=False)
    assert same(joined(ea.load_data("a.csv")), joined(ea.load_data(COUNTS)))


@pytest.mark.parametrize("classes", [("Mild", "None"), ("1.1", "1.10"), ("01", "02")])
def test_a_files_classes_and_row_names_stay_as_they_are_written(classes):
    ids = pd.Index([f"{row:04}" for row in ROWS], name="id")
    TABLE.assign(outcome=classes * 100).set_axis(ids).to_csv("a.csv")
    data = ea.load_data("a.csv", labels="outcome")
    assert data.class_names == classes
    assert data.index["test"].isin(ids).all()


def test_a_file_with_only_some_of_a_covariates_classes_is_read_as_in_training():
    table = TABLE.assign(site=["01", "02", "2b", "None"] * 50)
    table.to_csv("a.csv")
    table[:2].to_csv("b.csv")
    run = train(ea.load_data("a.csv", covariates="site"), out="run", detector=False)
    expected = ea.encode(run, table[:2], refine=False)["z_mean"].values
    assert ea.encode(run, "b.csv", refine=False)["z_mean"].values == pytest.approx(expected)
    table.assign(remark="1,5").to_csv("a.csv")
    assert same(ea.load("run").load_data().test, run.load_data().test)


@pytest.mark.parametrize(("column", "role"), [("outcome", "labels"), ("patient", "groups")])
def test_labels_or_groups_that_changed_in_the_file_are_refused(column, role):
    TABLE[:180].to_csv("a.csv")
    data = train(ea.load_data("a.csv", **ROLES), out="run", detector=False).load_data()
    TABLE.to_csv("a.csv")
    assert ea.load("run").load_data().groups["test"].equal(data.groups["test"])
    TABLE.assign(**{column: np.sort(TABLE[column])}).to_csv("a.csv")
    with pytest.raises(ea.EavaeError, match=f"The {role} in .*a.csv have changed"):
        ea.load("run").load_data()
    with pytest.raises(ea.EavaeError, match=f"other {role}"):
        ea.load("run", data=ea.load_data("a.csv", **ROLES))


def test_a_saved_table_goes_to_its_report_and_is_found_again(cli):
    cells = pd.DataFrame(COUNTS).add_prefix("gene ").assign(cell_type=TABLE["site"].values, phase="G1")
    cells.to_csv("cells.csv")
    options = ["--likelihood", "negative-binomial", "--labels", "cell_type", "--steps", 2, "--no-tuned"]
    cli("svi", "--model", "lognormal-normal", "--data", "cells.csv", *options, "--out", "run")
    assert Path("run/report.html").exists()
    cells.iloc[:, ::-1].to_csv("cells.csv")
    data = ea.load("run").load_data()
    assert (data.columns[:2], data.class_names) == (["gene 0", "gene 1"], ("north", "south", "west"))
    assert same(joined(data), joined(ea.load_data(COUNTS)))
