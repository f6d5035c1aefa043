import re

from ferrule.settings import Settings, load_settings
from ferrule.settings.era import SPELLINGS
from ferrule.settings.fields import variable_of
from tests.support.needs import ROOT

PAGE = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| `([A-Z_]+)` \| `(\w+)` \| (?:`(.*?)` )?\|", PAGE, re.MULTILINE)


def test_the_page_lists_each_variable_once_with_its_keyword():
    declared = [(variable_of(field), name) for name, field in Settings.model_fields.items()]
    assert sorted(row[:2] for row in ROWS) == sorted(pair for pair in declared if pair[0])


def test_the_defaults_on_the_page_are_the_real_ones(tmp_path):
    (tmp_path / ".env").write_text("".join(f"{variable}={default}\n" for variable, _, default in ROWS))
    typed = load_settings(code={}, flags={}, env_file=tmp_path / ".env")
    assert dict(typed) == dict(Settings())
    assert [name for _, name, default in ROWS if not default and getattr(typed, name) not in (None, ())] == []


def test_the_manual_lists_each_spelling_of_an_era():
    page = (ROOT / "docs" / "running.md").read_text(encoding="utf-8")
    for era, spellings in SPELLINGS.items():
        assert f"| {era} | {', '.join(f'`{word}`' for word in spellings)} |" in page
