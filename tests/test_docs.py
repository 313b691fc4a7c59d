"""Each page's shell and Python examples run, in order, in an empty directory, and its links resolve."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import pipeline
from pipeline.config.loader import read_toml
from pipeline.methods.registry import METHODS
from tests.formats.test_census_files import create_legacy_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if re.search("```(sh|python)", page.read_text())]
CODE_BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SETUP_COMMANDS = ("make", "pip")  # .ci/run runs these


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=get_page_id)
def test_examples_run(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    Path("download").mkdir()
    for name, content in create_legacy_files(2010).items():
        Path("download", name).write_bytes(content)
    shutil.make_archive("ri2010.pl", "zip", "download")
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, get_page_id(page), "exec"), {})
        elif language == "sh":
            for line in re.findall(r"^[^#\n].*", code, re.MULTILINE):
                command, *arguments = shlex.split(line, comments=True)
                if command == "tallyveil":
                    status, output = cli(*arguments)
                    assert status == 0, f"{line}\n{output}"
                elif command not in SETUP_COMMANDS:
                    subprocess.run(line, shell=True, check=True)
        elif path_comment := re.match(r"# (\S+\.toml)\n", code):
            Path(path_comment[1]).write_text(code)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=get_page_id)
def test_links_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append((path, anchor))
    assert broken_links == []


@pytest.mark.parametrize(("class_name", "settings"), [("Jitter", {}), ("Redraw", {"attribute": "age"})])
def test_an_example_method_needs_one_module_and_one_registry_entry(class_name, settings, tmp_path, monkeypatch):
    ((_, code),) = CODE_BLOCK.findall((ROOT / "docs/development.md").read_text())
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    exec(code, vars(module))
    monkeypatch.setitem(METHODS, "example", f"example:{class_name}")
    monkeypatch.chdir(tmp_path)
    config = read_toml(pipeline.init(".", "random_round"))
    config |= {"tables": {"age": "age"}, "protect": [{"method": "example", **settings}]}
    assert pipeline.run(config, "out", seed=1).manifest["method"] == "example"
    assert pipeline.report("out").rows.filter(metric="mae")["value"].max() > 0
