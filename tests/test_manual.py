"""The manual's code runs, its links lead somewhere, and its reference is up to date."""

import re
import runpy
import shlex
from pathlib import Path

import jax
import pytest
import typer.main

from perturbax.cli._app import app

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(text, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if blocks(text, "python")], ids=lambda p: p.name
)
def test_the_code_runs_and_its_assertions_hold(tmp_path, monkeypatch, page):
    code = "\n".join(blocks(PAGES[page], "python"))
    assert "assert " in code
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(code, {})


def test_the_commands_and_their_options_exist():
    text = "\n".join(block for text in PAGES.values() for block in blocks(text, "sh|console"))
    lines = re.findall(r"^(?:\$ )?perturbax (.*)", text, re.MULTILINE)
    assert len(lines) > 5
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line.split(" -- ")[0], True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in option.opts}
        assert {word for word in words if word.startswith("-")} <= known, line


def test_every_link_leads_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", text):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, (page.name, target, anchor)


@pytest.mark.usefixtures("nnx")
def test_the_api_reference_is_up_to_date_and_describes_everything():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["render"]()
    assert page == PAGES[ROOT / "docs" / "api.md"], "Run `make api`."
    assert not re.findall(r"^\| `(.*)` \|  \|$", page, re.MULTILINE)
