"""Runs the examples in the README and the manual."""

import re
import shlex
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import jax
import pytest
from probes import assert_close

import jaxpg
from jaxpg.cli import main
from jaxpg.options import ALGORITHMS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_the_python_examples_run_and_their_assertions_hold(page):
    source = "\n".join(blocks(page, "python"))
    assert "assert " in source
    exec(compile(source, page.name, "exec"), {"__name__": __name__})
    if Path("policy.bin").exists():
        alone = "import sys; sys.modules['jaxpg'] = None\n" + blocks(page, "python")[-1]
        subprocess.run([sys.executable, "-c", alone], check=True)


@pytest.mark.parametrize("name", ["command-line.md", "experiments.md", "games.md"])
def test_the_command_line_examples_run(name, capsys):
    page = ROOT / "docs" / name
    for kind, title in re.findall(r'^```(\w+ title="(.*)")', page.read_text("utf-8"), re.MULTILINE):
        Path(title).write_text(*blocks(page, kind), "utf-8")
    (script,) = blocks(page, "sh")
    assert {main(shlex.split(line)[1:]) for line in script.splitlines()} == {0}
    assert capsys.readouterr().out.startswith("".join(blocks(page, 'text title="output"')))


def test_two_hosts_give_what_one_process_gives():
    (script,) = blocks(ROOT / "docs/scaling.md", 'python title="hosts.py"')
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [subprocess.Popen([sys.executable, "-c", script, address, "2", i]) for i in "01"]
    try:
        assert [host.wait(200) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    algo, state = jaxpg.load("runs/hosts")
    alone, _ = algo.train(algo.init(jax.random.key(0)), 3)
    assert int(state.env_steps) == int(alone.env_steps)
    assert_close(state.opt_state[0].mu, alone.opt_state[0].mu, 1e-3)


def test_every_option_is_documented():
    text = (ROOT / "docs/python.md").read_text("utf-8")
    names = {field.name for options in ALGORITHMS.values() for field in fields(options)}
    assert not [name for name in names if f"`{name}`" not in text]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
