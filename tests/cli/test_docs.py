"""The manual's links lead somewhere, its commands exist, and its examples run."""

import re
import shlex
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from pydantic import BaseModel

from hpcpower.app.config import Config, load_config
from hpcpower.cli.main import main
from hpcpower.sandbox.history import synthetic_history, write_table

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_every_page_is_listed_in_the_readme():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_every_command_is_in_the_reference():
    reference = (ROOT / "docs/commands.md").read_text()
    assert [name for name in main.list_commands(None) if not re.search(rf"`{name}[` ]", reference)] == []


def test_every_key_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    missing = []
    for name, section in Config():
        keys = (
            type(section).model_fields
            if isinstance(section, BaseModel)
            else getattr(section, "__dataclass_fields__", [name])
        )
        missing += [f"{name}.{key}" for key in keys if not re.search(rf"[`.\n]{key}[` .]", manual)]
    assert missing == []


@pytest.mark.parametrize("name", ["budget.md", "configuration.md"])
def test_example_configurations_load(name, tmp_path):
    [example] = blocks(ROOT / "docs" / name, "toml")
    (tmp_path / "c.toml").write_text(example)
    assert load_config(tmp_path / "c.toml") != Config()


def test_the_guides_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(synthetic_history(300, int(time.time())), tmp_path / "jobs.csv")
    pages = (ROOT / "docs" / name for name in ("commands.md", "budget.md", "operations.md"))
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("hpcpowerctl")]
    assert len(commands) > 10
    for arguments in commands:
        result = CliRunner().invoke(main, arguments, env={"HPCPOWER_STATE_DIR": "./trial"}, catch_exceptions=False)
        assert result.exit_code == 0, (arguments, result.output)
