"""`metrics.csv` after a spreadsheet, pandas or a crash has had it."""

import io
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from jaxpg.runs import log, tensorboard

UPDATES = np.arange(1, 6)
COLUMNS = {name: UPDATES + 10 * i for i, name in enumerate(log.FORMATS)} | {
    "env_steps": 1000 + UPDATES,
    "seconds": UPDATES / 4,
    "episode_return": np.array([np.nan, 1.5, 2.5, -1e-9, np.inf]),
}


def through_pandas(change=lambda table: table, **keywords):
    return lambda text: change(pd.read_csv(io.StringIO(text))).to_csv(**{"index": False} | keywords)


FORMS = {
    "CR": lambda text: text.replace("\n", "\r"),
    "CRLF and a mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no final newline": str.rstrip,
    "a torn line": lambda text: text + "1",
    "zeros after a power cut": lambda text: text + "\0" * 9,
    "empty rows": lambda text: text.replace("\n", "\n\n  \n,,,,,,,,\n"),
    "capitals and spaces": lambda text: text.upper().replace(",", ", ").replace("_", " "),
    "newest first": through_pandas(lambda table: table[::-1]),
    "reordered": through_pandas(lambda table: table.iloc[:, ::-1]),
    "floats": through_pandas(lambda table: table.astype(float)),
    "an index": through_pandas(index=True),
    "quotes": through_pandas(quoting=1),
    "semicolons": through_pandas(sep=";", decimal=","),
    "grouped digits": lambda text: FORMS["semicolons"](text).replace(";100", ";1.00"),
    "tabs": through_pandas(sep="\t"),
}


@pytest.fixture
def path(tmp_path):
    log.rewind(path := tmp_path / "metrics.csv", 0, log.OPTIONAL)
    log.append(path, COLUMNS)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_was_saved_again_reads_rewinds_and_grows(path, form):
    path.write_bytes(FORMS[form](path.read_text()).encode())
    np.testing.assert_equal(log.read(path), COLUMNS)
    assert [log.rewind(path, updates) for updates in (5, 3)] == [1.25, 0.75]
    log.append(path, {name: column[3:] for name, column in COLUMNS.items()})
    np.testing.assert_equal(log.read(path), COLUMNS)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_notes_stay_with_their_rows_as_they_were_written(path, encoding):
    notes = ["007", 'déjà, "vu"', "NA", "1,5\nthen more", "dropped"]
    table = pd.read_csv(path).assign(Notes=notes)
    table.iloc[::-1, ::-1].to_csv(path, index=False, sep=";", encoding=encoding)
    log.rewind(path, 4)
    log.append(path, {name: column[4:] for name, column in COLUMNS.items()})
    found = pd.read_csv(path, dtype=str, na_filter=False, encoding=encoding)
    assert found["Notes"].tolist() == [*notes[:4], ""]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: ("My run\n" + text).encode(), "no column update"),
        (lambda text: text.encode("utf-16"), "no column update"),
        (lambda text: (text + "mean,,,1.5,,,,,\n").encode(), "line 7 has 'mean' for update"),
        (lambda text: text.replace("\n2,", "\n2,9,").encode(), "line 3"),
        (lambda text: text.replace("0.500000", "soon").encode(), "'soon' for seconds"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_never_cut(path, change, cause):
    path.write_bytes(content := change(path.read_text()))
    with pytest.raises(ValueError, match=cause):
        log.rewind(path, 3)
    assert path.read_bytes() == content


def test_a_resume_within_the_same_second_keeps_the_earlier_tensorboard_events(tmp_path):
    with mock.patch("time.time", return_value=1.8e9):
        for env_steps in 0, 100:
            with tensorboard.writer(tmp_path, env_steps):
                pass
    assert len(list(tmp_path.iterdir())) == 2
