"""`jaxpg game`, and the forms in which people save a table."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import assert_refused

from jaxpg.cli import payoffs

PAYOFF = [[1500.5, -1], [-0.25, 2]]
BOTH, NONE = (["a", "b"], ["x", "y"]), (["1", "2"], ["1", "2"])


def read(folder, content, *options):
    (path := folder / "game.csv").write_bytes(content.encode("utf-8", "surrogateescape"))
    return payoffs.read(path, *options)


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("1500.5,-1\n-.25,+2", NONE),
        ("\ufeffMy game, revised\r\r1500,5;-1\r;\r-0,25;2\r", NONE),
        ("1.5005e+03 -1.0e+00\n-2.5e-01  2.0e+00\n", NONE),
        ('sep=,\n,x,y,\na,"$1,500.50",($1.00),\nb,-25%,2,\n', BOTH),
        ("Season;2026\n;;Column player\n;me\\you;x;y\n;a;1.500,5;\u22121\n;b;-0,25 €;2\n", BOTH),
        ("x\ty\na\t1\xa0500,5\t-1\nb\t-0,25\t2\n", BOTH),
        ("x, y\n1500.5, -1\n-0.25, 2\n", (["1", "2"], ["x", "y"])),
        ("Title\na,1500.5,-1\nb,-0.25,2\n", (["a", "b"], ["1", "2"])),
        (",0,1\n0,1500.5,-1\n1,-0.25,2\n", (["0", "1"], ["0", "1"])),
        (",x,y\n10,1500.5,-1\n20,-0.25,2\n", (["10", "20"], ["x", "y"])),
        ("me\\you,7,5\n3,1500.5,-1\n9,-0.25,2\n", (["3", "9"], ["7", "5"])),
        (",x,y\n,$,$\na,1500.5,-1\nb,-0.25,2\n", BOTH),
        (",10,20\na,1500.5,-1\nb,-0.25,2\n", (["a", "b"], ["10", "20"])),
    ],
)
def test_each_form_gives_the_same_game(tmp_path, capsys, content, labels):
    table = read(tmp_path, content)
    assert (table.payoff.tolist(), table[1:]) == (PAYOFF, labels)
    assert not capsys.readouterr().err


@settings(max_examples=100)
@given(data=st.data(), shape=st.tuples(st.integers(2, 5), st.integers(2, 5)))
def test_any_table_that_a_spreadsheet_writes_is_read_back(data, shape):
    separator, mark = data.draw(st.sampled_from([",.", ";,", "\t.", "\t,", ",,", ";."]))
    payoff = np.random.default_rng(data.draw(st.integers(0, 99))).integers(-999, 999, shape) / 4
    names = st.sampled_from(["Plan 1", "a, b", "c; d", 'the "best"', "石", "two\nlines", "=A1"])
    sides = [data.draw(st.none() | st.lists(names, min_size=n, max_size=n)) for n in shape]
    rows = [[f"{x:g}".replace(".", mark) for x in row] for row in payoff]
    if sides[0]:
        rows = [[name, *row] for name, row in zip(sides[0], rows, strict=True)]
    if sides[1]:
        rows.insert(0, [data.draw(st.sampled_from(["", "move"]))] * bool(sides[0]) + sides[1])
    rows = [["Payoffs, 2026; draft 2"]] * data.draw(st.integers(0, 2)) + rows
    rows.insert(data.draw(st.integers(0, len(rows))), [""] * shape[1])
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    table = payoffs._table(text.getvalue(), None, None)
    np.testing.assert_array_equal(table.payoff, payoff)
    assert list(table[1:]) == [side or [""] * n for side, n in zip(sides, shape, strict=True)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2\n\n3,x\n", "cell B3 .* holds 'x'"),
        ("1,2,3\n4,5\n", "cell C2 .* is empty"),
        ("1,2\n3,4,5\n", "cell C1 .* is empty"),
        ("1,x,y\n4,5,6\n", "cell B1"),
        ("l,2\n3,4\n", "cell A1"),
        (",7,5\n3,4,1\n9,2,6\n", "cell A1 .* --labels both"),
        (",x,y\na,,\nb,1,2\n", "cell B2"),
        (",x,y\na,#REF!,#REF!\nb,1,2\n", "cell B2"),
        (",x,y\na,nan,1\nb,1,2\n", "cell B2"),
        ("1,1e999\n3,4\n", "cell B1"),
        (',x,y\na,"1,-1","-1,1"\nb,"-1,1","1,-1"\n', "cell B2"),
        ("1;1.500\n2;3\n", "cell B1 .* 1500 or 1.5: pass --decimal"),
        ("1,5;2,5\n0.5;1\n", "cell A2 .* another decimal mark"),
        (",x,y\nb,1,2\n\udce9,3,4\n", "cell A3 .* not UTF-8"),
        ("only,words\n", "cell B1"),
        ("\n,,\n", "it is empty"),
    ],
)
def test_what_is_wrong_or_in_doubt_is_named(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


def test_flags_settle_a_doubt_and_warnings_raise_one(tmp_path, capsys):
    assert read(tmp_path, ",7,5\n3,4,1\n", "both").payoff.tolist() == [[4, 1]]
    assert read(tmp_path, "1;1.500\n", None, ".").payoff.tolist() == [[1, 1.5]]
    assert read(tmp_path, "0,1,2\n5,3,4\n").payoff.shape == (2, 3)
    assert "--labels" in capsys.readouterr().err
    read(tmp_path, "a,5,3\nTotal,5,3\n")
    assert "'Total'" in capsys.readouterr().err


def test_a_file_past_a_limit_is_refused(tmp_path):
    with pytest.raises(ValueError, match="5,000,000 cells"):
        read(tmp_path, "1," * 10**4 + "\n1,2" * 1000)
    with pytest.raises(ValueError, match="120 MB"):
        payoffs.read(Path("/dev/zero"))


def test_the_command_solves_a_worked_game_or_says_that_it_has_not(run, result, tmp_path):
    (tmp_path / "my game.csv").write_text(";[b]Left;Right\nUp;2;-1\nDown;-1;1\n")
    solved = result("game", "my game.csv")
    assert solved["value"] == pytest.approx(0.2, abs=1e-3)
    np.testing.assert_allclose([solved["row"], solved["column"]], [[0.4, 0.6]] * 2, atol=1e-3)
    assert solved["nash_conv"] <= solved["tolerance"] <= 1e-3
    lines = [line.split() for line in run("game", "my game.csv")[1].splitlines()]
    assert ["[b]Left", "40.00%"] in lines
    assert ["Value", "0.2"] in lines
    _, out, err = run("game", "my game.csv", "--updates", 3, "--tolerance", "1e-5")
    assert "NOT within" in out
    assert "was not met" in err
    assert_refused(run("game", "my game.csv", "--tolerance", "-1"), "--tolerance")
