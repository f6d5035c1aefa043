"""Documents as people really write them."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import App, DefinitionError, Module
from ferrule.cli.tool_checks import review
from ferrule.sources.openapi.yaml_reader import read_yaml
from tests.sources.apis import STRING, document, obj, one, operation, parameter, posting, ref

YAML = """\
openapi: 3.0.0
info: {title: Odd, version: 2020-01-01}
x-shared: &shared {in: query}
paths:
  /x:
    get:
      operationId: op
      description: |
        \tTabbed \x92text
      parameters:
        - <<: *shared
          name: on
          schema: {type: string, enum: [yes, NO, 12:30, 2020-01-01, =, 1]}
      responses:
        200: {description: ok}
"""


def tools(source, **options):
    module = Module.from_openapi(source, "http://api.test", **options)
    listed = [tool.listing(True) for tool in module.catalog.tools.values()]
    assert [finding for finding in review("a", listed) if finding.level == "error"] == []
    return {tool["name"]: tool for tool in listed}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_has_the_scalars_of_1_2(tmp_path, encoding):
    (tmp_path / "a.yml").write_bytes(YAML.replace("\n", "\r\n").encode(encoding))
    choices = tools(tmp_path / "a.yml")["op"]["inputSchema"]["properties"]["on"]["enum"]
    assert choices == ["yes", "NO", "12:30", "2020-01-01", "=", "1"]


def test_yaml_that_would_not_end():
    doubling = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for text, problem in [(doubling, "aliases"), ("a: &a [*a]", "alias"), ("[" * 500 + "]" * 500, "deep")]:
        with pytest.raises(ValueError, match=problem):
            read_yaml(text)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
WORDS = st.sampled_from(
    ["string", "array", "object", "file", "binary", "(", "a", "", "#/components/schemas/A"]
)
KEYWORDS = st.sampled_from(
    "type format enum const default items prefixItems properties required additionalProperties allOf oneOf "  # noqa: SIM905
    "anyOf nullable readOnly minimum exclusiveMinimum maxLength multipleOf pattern description $ref a".split()
)
ANYTHING = st.recursive(
    SCALARS | WORDS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=5)
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(ANYTHING)
def test_yaml_gives_back_what_was_written(value):
    assert read_yaml(yaml.safe_dump(value)) == value


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(KEYWORDS, ANYTHING, max_size=6))
def test_any_schema_at_all_gives_a_valid_tool(schema):
    assert "op" in tools(
        posting(ref("A"), schemas={"A": schema}, parameters=[parameter("q", "query", schema)])
    )


def test_a_flaw_costs_only_its_operation_and_no_reference_is_fetched(api, caplog):
    paths = {
        "/a": {
            "get": operation("lost", parameters=[{"$ref": "#/nowhere"}]),
            "put": "text",
            "post": operation(),
        },
        "/b": {"$ref": f"{api.url}/item.json"},
        "/c": {
            "get": operation("loose", parameters=[parameter("q", "query", {"$ref": f"{api.url}/s.json"})])
        },
    }
    assert list(tools(document(paths))) == ["op", "loose"]
    assert "lost (GET /a) is left out, since #/nowhere leads nowhere" in caplog.text
    assert "PUT /a is left out" in caplog.text
    assert "s.json is outside the document" in caplog.text
    assert not api.seen


def test_references_to_files_stay_in_the_documents_folder(tmp_path):
    (tmp_path / "api" / "parts").mkdir(parents=True)
    (tmp_path / "outside.yaml").write_text("description: private")
    (tmp_path / "api/parts/a.yaml").write_text("A: {properties: {b: {$ref: '#/B'}}}\nB: {type: integer}")
    spec = posting(obj(a={"$ref": "parts/a.yaml#/A"}, c={"$ref": "../outside.yaml"}))
    (tmp_path / "api/main.json").write_text(json.dumps(spec))
    fields = tools(tmp_path / "api/main.json")["op"]["inputSchema"]["properties"]
    assert fields == {"a": {"properties": {"b": {"type": "integer"}}}, "c": {}}


def test_a_document_at_a_url_has_servers_relative_to_it(api):
    api.replies.append((200, {}, json.dumps(one() | {"servers": [{"url": "/v3"}]}).encode()))
    assert api.send(f"{api.url}/docs/openapi.json", base_url=None).target == "/v3/x"


def test_a_web_of_schemas_gives_a_small_tool():
    schemas = {f"S{n}": obj(**{f"p{k}": ref(f"S{(n * 7 + k) % 900}") for k in range(12)}) for n in range(900)}
    assert len(json.dumps(tools(posting(ref("S0"), schemas=schemas)))) < 40_000


def test_names_are_legal_and_unique_even_under_a_prefix():
    ids = ["a/b", "a_b", "a_b", "x" * 70, "x" * 71, None, "删除"]
    spec = document({f"/p{n}/{{id}}": {"get": operation(name)} for n, name in enumerate(ids)})
    names = list(tools(spec))
    assert names[:3] + names[5:] == ["a_b_3", "a_b", "a_b_2", "get_p5_id", "get_p6_id"]
    app = App("test")
    app.include(Module.from_openapi(spec, "http://api.test"), prefix="long_prefix")
    assert len(app.catalog.tools) == 7


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": "PETS"}, "list remove"),
        ({"include": ["get"], "exclude": "/admin/*"}, "list"),
        ({"include": ["DELETE /pets/{id}", "stat*"]}, "remove stats"),
        ({"exclude": lambda operation: "pets" in operation.tags}, "stats"),
        ({"include": []}, ""),
    ],
)
def test_choosing_operations(options, names):
    paths = {
        "/pets": {"get": operation("list", tags=["pets"])},
        "/pets/{id}": {"delete": operation("remove", tags=["pets"])},
        "/admin/stats": {"get": operation("stats")},
    }
    assert list(tools(document(paths), **options)) == names.split()


@pytest.mark.parametrize(
    ("source", "options", "problem"),
    [
        (one(), {"exclude": "opp"}, "matches no operation"),
        (one(), {"confirm": "op"}, "matches no operation that writes"),
        (one(), {"headers": {"X-Key": None}}, "not a line of text"),
        (one(), {"base_url": "api.test"}, "not an http or https URL"),
        (one(), {"header": {}}, "no option 'header'"),
        ({"paths": {}}, {}, "neither"),
        ("missing.yaml", {}, "cannot be read"),
    ],
)
def test_mistakes_are_named(source, options, problem):
    with pytest.raises(DefinitionError, match=problem):
        Module.from_openapi(source, **options)


def test_a_document_is_a_target_of_the_command_line(api, tmp_path):
    (tmp_path / "api.yaml").write_text(yaml.safe_dump(one(parameters=[parameter("q", "query", STRING)])))
    (tmp_path / ".env").write_text("""OPENAPI_HEADERS={"X-Key": "k"}""")
    env = os.environ | {"OPENAPI_BASE_URL": api.url}
    for words in (["check", "api.yaml"], ["call", "api.yaml", "op", "q=1"]):
        command = [sys.executable, "-m", "ferrule", *words]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert [(seen.target, seen.headers["x-key"]) for seen in api.seen] == [("/x?q=1", "k")]


def test_an_app_with_no_source_imports_none():
    code = "import sys, ferrule; ferrule.App('a')\n"
    code += "assert not {'ferrule.sources', 'aiohttp', 'yaml'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_dict_that_contains_itself():
    node = obj(name=STRING)
    node["properties"] |= dict.fromkeys("abcdef", node)
    assert len(json.dumps(tools(posting(node)))) < 5_000


def test_a_code_keeps_its_leading_zero():
    # PyYAML writes 08 with no quotes, since it is no octal number.
    codes = ["07", "08", "09", "10"]
    assert read_yaml(yaml.safe_dump(codes)) == codes
    assert read_yaml("[0, -0, 0.5, 10, 0x10, 0742]") == [0, 0, 0.5, 10, 16, "0742"]


def test_whole_sections_in_other_files_under_any_folder_name(tmp_path):
    folder = tmp_path / "C# 100%25"
    folder.mkdir()
    files = {
        "main.json": document({"$ref": "paths.json"}, components={"schemas": {"$ref": "schemas.json"}}),
        "paths.json": {"/x": {"$ref": "x.json"}},
        "x.json": posting({"$ref": "main.json#/components/schemas/A"})["paths"]["/x"],
        "schemas.json": {"A": obj(a=STRING)},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    assert tools(folder / "main.json")["op"]["inputSchema"]["properties"] == {"a": STRING}
    with pytest.raises(DefinitionError, match=r"paths\.json is outside"):
        tools(files["main.json"])


def test_a_reference_that_passes_through_itself_costs_only_its_schema():
    assert "op" in tools(posting(ref("A/b"), schemas={"A": ref("A/b")}))


def test_a_name_or_tag_that_is_also_a_method():
    paths = {
        "/chains": {"get": operation("chains", tags=["Options"]), "delete": operation("delete")},
        "/sql": {"post": operation("query"), "delete": operation("delete_1")},
        "/posts": {"get": operation("posts", tags=["Post"])},
    }
    assert list(tools(document(paths), exclude=["Options", "query", "delete"])) == ["posts"]
    assert list(tools(document(paths), include=["POST", "OPTIONS"])) == ["query"]
    with pytest.raises(DefinitionError, match="both a method and"):
        tools(document(paths), include="Post")
