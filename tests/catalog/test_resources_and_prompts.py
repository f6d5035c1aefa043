import enum
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

import mcp_types
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp.shared.inbound import encode_header_value

from ferrule import DefinitionError, File, Image, Message, Module
from tests.support.wire import LEGACY


@dataclass
class Order:
    id: int
    note: str | None = None


class Tone(enum.Enum):
    WARM = "warm"
    WRY = "wry"
    COLD = "cold"


def read(wire, uri):
    # A header carries ASCII alone.
    encoded = {"mcp-name": encode_header_value(uri)}
    return wire.reply("resources/read", {"uri": uri}, encoded)


def content(wire, uri):
    return read(wire, uri)["result"]["contents"][0]["text"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("hi \ud83d", [{"mimeType": "text/plain", "text": "hi \ufffd"}]),
        (b"\xff", [{"mimeType": "application/octet-stream", "blob": "/w=="}]),
        ([Order(1)], [{"mimeType": "application/json", "text": '[{"id":1,"note":null}]'}]),
        (Image(b"GIF8"), [{"mimeType": "image/gif", "blob": "R0lGOA=="}]),
        (
            [File("a", "x://a", "text/csv"), mcp_types.TextResourceContents(uri="x://b", text="b")],
            [{"uri": "x://a", "mimeType": "text/csv", "text": "a"}, {"uri": "x://b", "text": "b"}],
        ),
    ],
)
def test_a_resource_serves_text_bytes_json_or_parts(app, wire, value, expected):
    app.resource("x://it", name="it")(lambda: value)
    assert read(wire, "x://it")["result"]["contents"] == [{"uri": "x://it"} | item for item in expected]


def test_resources_and_templates_are_listed_apart(app, wire):
    @app.resource("docs://readme", mime_type="text/markdown", annotations={"priority": 1})
    def readme():
        """Start here."""

    @app.resource("orders://{id}")
    def order(id: int) -> Order: ...

    assert wire.result("resources/list")["resources"] == [
        {
            "uri": "docs://readme",
            "name": "readme",
            "description": "Start here.",
            "mimeType": "text/markdown",
            "annotations": {"priority": 1},
        }
    ]
    assert wire.result("resources/templates/list")["resourceTemplates"] == [
        {"uriTemplate": "orders://{id}", "name": "order", "mimeType": "application/json"}
    ]


def test_a_resource_has_its_own_cache_hints(app, modern):
    app.resource("x://it", name="it", ttl_ms=5000, cache_scope="public")(lambda: "")
    result = read(modern, "x://it")["result"]
    assert (result["ttlMs"], result["cacheScope"]) == (5000, "public")


def test_template_values_are_matched_then_decoded_then_typed(app, wire):
    @app.resource("cafe://x/é/{city}/{id}{?limit,tags}")
    def find(city: str, id: int, limit: int = 10, tags: list[str] | None = None) -> str:
        return repr((city, id, limit, tags))

    assert content(wire, "cafe://x/%C3%A9/Troms%C3%B8%2Fnord/7?limit=2") == "('Tromsø/nord', 7, 2, None)"
    assert content(wire, 'cafe://x/é/Tromsø/7?limit=&tags=["a"]') == "('Tromsø', 7, 10, ['a'])"
    error = read(wire, "cafe://x/é/Oslo/seven")["error"]
    assert error["code"] == -32602
    assert "id: Input should be a valid integer" in error["message"]


def test_an_accent_in_a_fixed_uri_matches_encoded_or_not(app, modern):
    app.resource("menu://café", name="menu")(lambda: "soup")
    assert content(modern, "menu://café") == content(modern, "menu://caf%C3%A9") == "soup"


def test_the_most_specific_match_wins_whatever_the_order(app, modern):
    for uri in "x://{+a}", "x://{a}/log", "x://logs/{a}", "x://logs/today":
        app.resource(uri, name="x")(lambda a="", *, _uri=uri: _uri)
    found = [content(modern, uri) for uri in ("x://a/b", "x://a/log", "x://logs/log", "x://logs/today")]
    assert found == ["x://{+a}", "x://{a}/log", "x://logs/{a}", "x://logs/today"]
    app.remove_resource("x://logs/{a}")
    assert content(modern, "x://logs/log") == "x://{a}/log"


@pytest.mark.parametrize(
    "uri",
    [
        "f://../secret",
        "f://a/%2E%2E/%2E%2E/secret",
        "f://..%5Csecret",
        "f:///secret",
        "f://C:%5Csecret",
        "f://a%00.txt",
        "g://parts/a/../../secret",
        "g://parts//secret",
    ],
)
def test_a_value_that_could_leave_a_folder_never_reaches_the_handler(app, modern, uri):
    seen = []
    app.resource("f://{+path}", name="f")(lambda path: seen.append(path))
    app.resource("g://parts{/path*}", name="g")(lambda path: seen.append(path))
    assert "path may not be" in read(modern, uri)["error"]["message"]
    assert not seen


def test_harmless_dots_pass_and_the_guard_can_be_lifted(app, modern):
    app.resource("diff://{+range}", name="diff")(lambda range: range)
    app.resource("any://{+path}", name="any", allow_paths=["path"])(lambda path: path)
    assert content(modern, "diff://v1..v2") == "v1..v2"
    assert content(modern, "any://../up") == "../up"


def test_none_means_not_found(app, wire):
    app.resource("orders://{id}", name="order")(lambda id: None)
    assert read(wire, "orders://1")["error"]["code"] == (-32002 if wire.version == LEGACY else -32602)


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_encoded_values_come_back(first, second):
    module = Module()
    module.resource("x://{a}/{b}", name="x")(lambda a, b: "")
    _, values = module.catalog.find_resource(f"x://{quote(first, safe='')}/{quote(second, safe='')}")
    assert values == {"a": first, "b": second}


@pytest.mark.parametrize(
    ("uri", "options", "problem"),
    [
        ("orders/{id}", {}, "not a URI"),
        ("x://a b/{id}", {}, "not a URI"),
        ("x://{id", {}, "Unclosed"),
        ("x://{id}/{other}", {}, "no parameter 'other'"),
        ("x://fixed", {}, "nothing fills parameter 'id'"),
        ("x://a{?id}", {}, "may leave out query value 'id'"),
        ("x://{id}", {"ttl_ms": -1}, "ttl_ms is -1"),
        ("x://{id}", {"cache_scope": "shared"}, "cache_scope is 'shared'"),
    ],
)
def test_a_mistaken_resource_fails_at_registration(app, uri, options, problem):
    with pytest.raises(DefinitionError, match=problem):
        app.resource(uri, **options)(lambda id: "")


def test_a_prompt_takes_typed_arguments_as_text(app, wire):
    @app.prompt
    def reply(ids: list[int], tone: Tone = Tone.WARM, words: int = 50):
        """Draft a reply.

        Args:
            ids: The orders.
        """
        return [f"{ids} {tone.value} {words}", Message(["Dear", Image(b"GIF8")], "assistant")]

    [listing] = wire.result("prompts/list")["prompts"]
    assert listing["arguments"][:2] == [
        {"name": "ids", "description": "The orders.", "required": True},
        {"name": "tone", "required": False},
    ]
    result = wire.result(
        "prompts/get", {"name": "reply", "arguments": {"ids": "[1]", "tone": "wry", "words": ""}}
    )
    assert result["description"] == "Draft a reply."
    assert result["messages"] == [
        {"role": "user", "content": {"type": "text", "text": "[1] wry 50"}},
        {"role": "assistant", "content": {"type": "text", "text": "Dear"}},
        {"role": "assistant", "content": {"type": "image", "data": "R0lGOA==", "mimeType": "image/gif"}},
    ]
    assert "ids: Field required" in wire.error("prompts/get", {"name": "reply"})["message"]


HELLO = {"role": "assistant", "content": {"type": "text", "text": "Hello"}}


@pytest.mark.parametrize(
    "value",
    [
        HELLO,
        [{"role": "assistant", "content": "Hello"}],
        mcp_types.PromptMessage(**HELLO),
        mcp_types.GetPromptResult(messages=[HELLO]),
    ],
)
def test_a_prompt_may_return_wire_shapes(app, wire, value):
    app.prompt(lambda: value, name="hello")
    assert wire.result("prompts/get", {"name": "hello"})["messages"] == [HELLO]


def complete(wire, ref, argument, value, **known):
    params = {"ref": ref, "argument": {"name": argument, "value": value}, "context": {"arguments": known}}
    return wire.result("completion/complete", params)["completion"]


def test_choices_complete_by_themselves(app, wire):
    @app.prompt
    def reply(
        tone: Tone | None = None, size: Literal[1, 10, 2] = 1, formal: bool = False, free: str = ""
    ): ...

    ref = {"type": "ref/prompt", "name": "reply"}
    assert complete(wire, ref, "tone", "W") == {"values": ["warm", "wry"], "total": 2, "hasMore": False}
    assert complete(wire, ref, "size", "1")["values"] == ["1", "10"]
    assert complete(wire, ref, "formal", "")["values"] == ["true", "false"]
    assert complete(wire, ref, "free", "")["values"] == []


def test_a_completion_sees_the_other_arguments_and_is_capped(app, wire):
    @app.resource("shops://{shop}/{id}")
    def order(shop: str, id: str): ...

    @app.completion(order, "id")
    def ids(value, arguments):
        return (f"{arguments['shop']}-{value}{number}" for number in range(150))

    @app.completion("shops://{shop}/{id}", "shop")
    async def shops(value, caller):
        return [f"{value} for {caller}"]

    ref = {"type": "ref/resource", "uri": "shops://{shop}/{id}"}
    found = complete(wire, ref, "id", "7", shop="oslo")
    assert (found["values"][0], len(found["values"]), found["total"], found["hasMore"]) == (
        "oslo-70",
        100,
        150,
        True,
    )
    assert complete(wire, ref, "shop", "o")["values"] == ["o for None"]


def test_a_mistaken_completion_fails_at_registration(app):
    app.prompt(lambda tone: "", name="reply")
    with pytest.raises(DefinitionError, match="no prompt or template 'other'"):
        app.completion("other", "tone")
    with pytest.raises(DefinitionError, match="no argument 'tune'"):
        app.completion("reply", "tune")(lambda value: [])
    with pytest.raises(DefinitionError, match="cannot be called"):
        app.completion("reply", "tone")(lambda value, ctx: [])


def test_a_message_written_as_a_dict_may_hold_a_list_of_blocks(app, wire):
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    app.prompt(lambda: [{"role": "assistant", "content": parts}], name="pair")
    messages = wire.result("prompts/get", {"name": "pair"})["messages"]
    assert messages == [{"role": "assistant", "content": part} for part in parts]


@pytest.mark.parametrize(
    ("template", "hint", "uri", "expected"),
    [
        ("x://a{?v}", list[str], "x://a?v=a", ["a"]),
        ("x://a{?v}", list[str], "x://a?v=a,b", ["a", "b"]),
        ("x://a{?v}", list[str], "x://a?v=a&other=1&v=b+c", ["a", "b+c"]),
        ("x://a{?v}", list[str], "x://a?v=a%2Cb", ["a,b"]),
        ("x://a{?v}", list[str], "x://a?v=", None),
        ("x://a{?v}", str, "x://a?v=a,b", "a,b"),
        ("x://a{?v*}", list[int] | None, "x://a?v=1&v=2,3", [1, 2, 3]),
        ("x://a{?v*}", dict[str, int], "x://a?b=1&c=2", {"b": 1, "c": 2}),
        ("x://a?b=1{&v}", list[str], "x://a?b=1&v=a,b", ["a", "b"]),
        ("x://{v*}", str, "x://a/b/c%20d.md", "a/b/c d.md"),
        ("x://{v*}/raw", str, "x://a/b/raw", "a/b"),
        ("x://{v*}", list[str], "x://a/b%2Fc,d", ["a", "b/c,d"]),
        ("x://a{/v*}", str, "x://a/b/c", "b/c"),
        ("x://a{/v*}", list[str], "x://a/b/c%2Fd", ["b", "c/d"]),
        ("x://a/{v}", list[int], "x://a/1,2", [1, 2]),
        ("x://a/{v}", list[str], "x://a/b%2Cc", ["b,c"]),
        ("x://a/{v}", str, "x://a/Oslo,Norway", "Oslo,Norway"),
    ],
)
def test_templates_as_the_rfc_and_other_frameworks_write_them(app, wire, template, hint, uri, expected):
    def show(v: hint = None) -> str:
        return repr(v)

    app.resource(template)(show)
    assert content(wire, uri) == repr(expected)
    assert wire.result("resources/templates/list")["resourceTemplates"][0]["uriTemplate"] == template


def test_a_hyphen_in_a_variable_is_an_underscore_in_its_parameter(app, wire):
    app.resource("x://{user-id}{?sort-by}", name="x")(lambda user_id, sort_by="": f"{user_id} {sort_by}")
    assert content(wire, "x://7?sort-by=age") == "7 age"


@given(st.lists(st.text(min_size=1).filter(lambda item: item[0] != "[" and "\uffff" not in item), min_size=1))
def test_any_encoded_list_comes_back(items):
    def show(a: list[str], b: list[str] | None = None): ...

    module = Module()
    module.resource("x://{a}{?b}")(show)
    joined = ",".join(quote(item, safe="") for item in items)
    assert module.catalog.find_resource(f"x://{joined}?b={joined}")[1] == {"a": items, "b": items}


@pytest.mark.parametrize(
    ("uri", "fix"),
    [("x://{a:3}/{b}", "Write {a}"), ("x://{a}{b}", "text between"), ("x://{a*}/{b*}", "only one")],
)
def test_the_refusal_of_a_template_names_the_fix(uri, fix):
    with pytest.raises(DefinitionError, match=fix):
        Module().resource(uri, name="x")(lambda a, b: "")


def test_the_path_guard_covers_the_other_forms_and_names_the_fix(app, wire):
    app.resource("wiki://{path*}", name="wiki")(lambda path: path)
    assert "allow_paths=['path']" in read(wire, "wiki://a/../../secret")["error"]["message"]


def test_a_resource_serves_the_sdks_content_as_content(app, wire):
    app.resource("x://it", name="it")(lambda: mcp_types.ImageContent(data="R0lGOA==", mime_type="image/gif"))
    expected = {"uri": "x://it", "mimeType": "image/gif", "blob": "R0lGOA=="}
    assert read(wire, "x://it")["result"]["contents"] == [expected]


def test_lookup_passes_over_what_is_not_shown():
    module = Module()
    module.resource("x://{+any}", name="open")(lambda any: any)
    module.resource("x://secret", name="hidden")(lambda: "")
    module.resource("x://vault/{key}", name="hidden")(lambda key: "")
    for rest in "secret", "vault/1", "missing":
        entry, values = module.catalog.find_resource(f"x://{rest}", lambda entry: entry.name != "hidden")
        assert (entry.name, values) == ("open", {"any": rest})
