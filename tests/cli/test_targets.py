import calendar
import sys

import pytest

from ferrule.cli.targets import TargetError, load_app

APP = "from ferrule import App\napp = App('found')\n"


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """`write(name, source)` makes a file in the working folder. Imports of it are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, source=APP):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, encoding="utf-8")
        return path

    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("shop.py", "shop.py"),
        ("shop.py", "shop.py:app"),
        ("shop.py", " ./shop.py: "),
        ("shop.py", "shop"),
        ("my apps/caf\u00e9-shop.v2.py", "my apps/caf\u00e9-shop.v2.py:app"),
        ("shop", "shop"),
        ("__main__.py", "__main__.py"),
        ("shop/__init__.py", "shop/__init__.py"),
        ("shop/__init__.py", "shop:app"),
    ],
)
def test_an_app_is_found_and_knows_its_file(write, file, target):
    path = write(file)
    assert load_app(target).file == path


def test_a_sibling_that_imports_the_file_gets_the_same_app_and_main_does_not_run(write):
    write("code/tools.py", "from shop import app\n@app.tool\ndef hello() -> str: ...\n")
    path = write("code/shop.py", APP + "import tools\nif __name__ == '__main__':\n    1 / 0\n")
    assert list(load_app(str(path)).catalog.tools) == ["hello"]


@pytest.mark.parametrize("target", ["shop/web/main.py:other", "shop.web.main:other"])
def test_relative_imports_work_in_a_package(write, target):
    write("shop/__init__.py", "NAME = 'from the package'")
    write("shop/web/__init__.py", "")
    write("shop/web/main.py", "from ferrule import App\nfrom .. import NAME\nother = App(NAME)")
    assert load_app(target).runtime().name == "from the package"


def test_a_file_named_like_an_imported_module_does_not_replace_it(write):
    path = write("calendar.py")
    assert load_app("calendar.py").file == path
    assert sys.modules["calendar"] is calendar


def test_two_files_of_one_name_are_two_apps(write):
    paths = [write("a/shop.py"), write("b/shop.py")]
    assert [load_app(str(path)).file for path in paths] == paths


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (APP, "missing.py", "missing.py does not exist"),
        (APP, r"C:\apps\missing.py", "missing.py does not exist"),
        (APP, "./", "is a folder"),
        (APP, "missing.module:app", "no file or module called 'missing.module'"),
        (APP, "shop.py:server", "nothing called 'server'. Did you mean shop.py:app"),
        ("app = 3", "shop.py", "'app' in shop.py is of type int, not ferrule.App"),
        ("", "shop.py", "Add `app = App"),
        (APP + "app.run()", "shop.py", "Put that call under `if __name__"),
    ],
)
def test_a_wrong_target_is_explained(write, source, target, message):
    write("shop.py", source)
    with pytest.raises(TargetError, match=message):
        load_app(target)


@pytest.mark.parametrize("target", ["shop.py", "shop:app"])
def test_the_apps_own_missing_import_is_not_blamed_on_the_target(write, target):
    write("shop.py", "import shop_driver")
    with pytest.raises(ModuleNotFoundError, match="shop_driver"):
        load_app(target)
