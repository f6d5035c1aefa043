"""Every Python example in the README and the manual runs."""

import asyncio
import inspect
import re
import sys
import types

import pytest

from ferrule import App
from ferrule.testing import Client
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- file: (\S+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(kind == "python" for _, kind, _ in blocks(page))],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("manual_page")
    module.__file__ = str(tmp_path / "manual_page.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for name, _, code in blocks(page):
        if name:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(code, encoding="utf-8")
    try:
        for name, kind, code in blocks(page):
            if kind == "python" and not name:
                exec(compile(code, module.__file__, "exec"), vars(module))
        for name, value in list(vars(module).items()):
            if isinstance(value, App):
                with Client(value) as client:
                    assert isinstance(client.list_tools(), list)
            elif name.startswith("test_") and inspect.iscoroutine(ran := value()):
                asyncio.run(ran)
    finally:
        for name, _, _ in blocks(page):
            sys.modules.pop(name.removesuffix(".py"), None)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", prose):
        linked = (page.parent / target if target else page).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.+)", BLOCK.sub("", linked), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target
