"""The how-to page on inference covers every method. tests/test_docs.py runs its examples."""

import re
from pathlib import Path

import pipeline
from pipeline.methods.registry import METHODS

GUIDE = Path(__file__).parents[2] / "docs/how-to/inference.md"


def test_guide_says_for_every_method_whether_to_ignore_it_and_what_to_call():
    section = GUIDE.read_text().partition("## Which function to call")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.+?) \| (.+?) \| (.+?) \|$", section, re.MULTILINE)
    assert sorted(name for methods, _, _ in rows for name in re.findall(r"`(\w+)`", methods)) == sorted(METHODS)
    functions = re.findall(r"`((?:fit|estimate|bound|sample|assess)_\w+)`", section)
    assert [
        name for name in functions if not hasattr(pipeline, name) or f"pipeline.{name}(" not in GUIDE.read_text()
    ] == []
