import runpy

import pytest

from ferrule import App, Caller, DefinitionError, Image, Module, View
from ferrule.testing import Client, RequestError
from tests.support.catalog import listed
from tests.support.wire import text

MIME_TYPE = "text/html;profile=mcp-app"


@pytest.fixture
def page(tmp_path):
    path = tmp_path / "page.html"
    path.write_text("<p>héllo</p>", encoding="utf-8-sig")
    return path


def read(wire, uri):
    return wire.result("resources/read", {"uri": uri})["contents"][0]


def test_a_tool_points_to_its_page_and_the_page_states_its_needs(app, wire, page):
    view = View(
        page, connect="https://api.example.com/", permissions=["camera"], border=False, visibility=["app"]
    )
    app.tool(lambda: 1, name="show", view=view, meta={"mine": 1})
    assert listed(wire, "show")["_meta"] == {
        "ui": {"resourceUri": "ui://tools/show.html", "visibility": ["app"]},
        "openai/outputTemplate": "ui://tools/show.html",
        "openai/widgetAccessible": True,
        "openai/visibility": "private",
        "mine": 1,
    }
    [listing] = wire.result("resources/list")["resources"]
    served = read(wire, listing["uri"])
    assert listing["mimeType"] == served["mimeType"] == MIME_TYPE
    assert served["text"].startswith("<!doctype html><script>")
    assert served["text"].endswith("</script><p>héllo</p>")
    assert listing["_meta"] == served["_meta"]
    assert served["_meta"] == {
        "ui": {
            "csp": {"connectDomains": ["https://api.example.com"], "resourceDomains": []},
            "permissions": {"camera": {}},
            "prefersBorder": False,
        },
        "openai/widgetCSP": {"connect_domains": ["https://api.example.com"], "resource_domains": []},
        "openai/widgetPrefersBorder": False,
    }


def test_the_script_follows_the_opening_tags_and_an_edit_shows_at_once(app, modern, page):
    app.tool(lambda: 1, name="show", view=page)
    opening = '<!-- <head> -->\n<!DOCTYPE html><HTML data-a=">"><head><meta charset="utf-8">'
    page.write_text(f"{opening}<header></header>", encoding="utf-8")
    assert read(modern, "ui://tools/show.html")["text"].startswith(f"{opening}<script>")


@pytest.mark.parametrize("value", [None, Image(b"GIF8"), {"a": 1}])
def test_a_tool_with_a_view_always_has_text(app, modern, page, value):
    app.tool(lambda: value, name="show", view=page)
    assert any(block.get("text") for block in modern.call("show")["content"])


def test_a_page_comes_and_goes_with_its_tool_under_its_prefix(app, modern, page):
    module = Module()
    module.tool(lambda: "hi", name="show", view=page)
    app.include(module, prefix="shop")
    assert text(modern.call("shop_show")) == "hi"
    assert (
        read(modern, listed(modern, "shop_show")["_meta"]["ui"]["resourceUri"])["uri"]
        == "ui://tools/shop_show.html"
    )
    module.remove_tool("show")
    assert modern.result("resources/list")["resources"] == []
    assert not app.catalog.has_views


@pytest.mark.parametrize("uri", ["ui://tools/show.html", "ui://orders/1"])
def test_a_page_is_guarded_like_its_owner(page, uri):
    app = App("views")
    module = Module(scopes=["orders"], visible=lambda caller: caller.subject == "ada")
    module.tool(lambda: 1, name="show", view=page)
    module.resource("orders://{id}", name="order", view=page)(lambda id: id)
    app.include(module)
    scopes = frozenset({"orders"})
    with Client(app, caller=Caller("ada", scopes=scopes)) as client:
        assert "héllo" in client.read(uri).text
        with pytest.raises(RequestError) as refused:
            client.as_caller(Caller("ada")).read(uri)
        assert refused.value.status == 403
        with pytest.raises(RequestError, match="not found"):
            client.as_caller(Caller("bob", scopes=scopes)).read(uri)


@pytest.mark.parametrize("view", ["'page.html'", "View('page.html')"])
def test_a_relative_path_starts_beside_the_declaring_file(page, view):
    script = page.with_name("server.py")
    script.write_text(f"from ferrule import *\napp = App('a')\napp.tool(lambda: 1, name='a', view={view})")
    with Client(runpy.run_path(str(script))["app"]) as client:
        assert "héllo" in client.read("ui://tools/a.html").text


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"connect": ["api.example.com"]}, "not an origin"),
        ({"assets": ["https://a.example; script-src *"]}, "not an origin"),
        ({"permissions": ["usb"]}, "permissions has 'usb'"),
        ({"visibility": ["user"]}, "visibility has 'user'"),
    ],
)
def test_a_mistaken_view_fails_at_registration(page, options, problem):
    with pytest.raises(DefinitionError, match=problem):
        View(page, **options)


def test_a_missing_file_fails_at_registration(app):
    with pytest.raises(DefinitionError, match=r"view 'gone.html': it cannot be read.*catalog"):
        app.tool(lambda: 1, name="show", view="gone.html")


def test_display_modes_and_base_uris_are_on_the_pages_resource(app, wire, tmp_path):
    (page := tmp_path / "page.html").write_text("<p>")
    view = View(page, display_modes=["fullscreen", "inline"], base_uris=["https://cdn.example.com/"])
    app.tool(lambda: 1, name="show", view=view)
    ui = wire.result("resources/read", {"uri": "ui://tools/show.html"})["contents"][0]["_meta"]["ui"]
    assert ui["availableDisplayModes"] == ["fullscreen", "inline"]
    assert ui["preferredDisplayMode"] == "fullscreen"
    assert ui["csp"]["baseUriDomains"] == ["https://cdn.example.com"]
    with pytest.raises(DefinitionError, match="Choose from inline, fullscreen, pip"):
        View(page, display_modes=["modal"])
