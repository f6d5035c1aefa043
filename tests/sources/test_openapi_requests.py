"""What goes on the wire. openapi-core reads each request back, by the same document."""

import email
from urllib.parse import parse_qsl, unquote

import pytest
from openapi_core import OpenAPI
from openapi_core.testing import MockRequest
from werkzeug.datastructures import MultiDict

from tests.sources.apis import INTEGER, STRING, document, obj, one, operation, parameter, posting, ref

LIST = {"type": "array", "items": STRING}
COLOUR = obj(R=INTEGER, G=INTEGER)
VALUES = {"text": (STRING, "blue"), "list": (LIST, ["blue", "black"]), "object": (COLOUR, {"R": 1, "G": 2})}
FORM = "application/x-www-form-urlencoded"


def read_back(spec, seen):
    path, _, query = seen.target.partition("?")
    request = MockRequest(
        "http://api.test",
        seen.method,
        unquote(path),
        args=MultiDict(parse_qsl(query)),
        headers=seen.headers,
        cookies=dict(pair.split("=", 1) for pair in seen.headers.get("cookie", "").split("; ") if pair),
        data=seen.body,
        content_type=seen.headers.get("content-type", ""),
    )
    result = OpenAPI.from_dict(spec).unmarshal_request(request)
    assert not [error.__cause__ or error for error in result.errors]
    return result


@pytest.mark.parametrize(
    ("place", "style", "explode", "kind", "expected"),
    [
        ("path", "simple", False, "list", "/x/blue,black"),
        ("path", "simple", False, "object", "/x/R,1,G,2"),
        ("path", "simple", True, "object", "/x/R=1,G=2"),
        ("path", "label", False, "text", "/x/.blue"),
        ("path", "label", False, "list", "/x/.blue,black"),
        ("path", "label", True, "list", "/x/.blue.black"),
        ("path", "label", True, "object", "/x/.R=1.G=2"),
        ("path", "matrix", False, "text", "/x/;c=blue"),
        ("path", "matrix", False, "list", "/x/;c=blue,black"),
        ("path", "matrix", True, "list", "/x/;c=blue;c=black"),
        ("path", "matrix", False, "object", "/x/;c=R,1,G,2"),
        ("path", "matrix", True, "object", "/x/;R=1;G=2"),
        ("query", "form", True, "list", "/x?c=blue&c=black"),
        ("query", "form", False, "list", "/x?c=blue,black"),
        ("query", "form", True, "object", "/x?R=1&G=2"),
        ("query", "form", False, "object", "/x?c=R,1,G,2"),
        ("query", "spaceDelimited", False, "list", "/x?c=blue%20black"),
        ("query", "pipeDelimited", False, "list", "/x?c=blue%7Cblack"),
        ("query", "deepObject", True, "object", "/x?c%5BR%5D=1&c%5BG%5D=2"),
        ("header", "simple", False, "list", "blue,black"),
        ("header", "simple", True, "object", "R=1,G=2"),
        ("cookie", "form", False, "list", "c=blue,black"),
    ],
)
def test_every_style(api, place, style, explode, kind, expected):
    schema, value = VALUES[kind]
    declared = parameter("c", place, schema, style=style, explode=explode)
    spec = one("/x/{c}" if place == "path" else "/x", parameters=[declared])
    seen = api.send(spec, {"c": value})
    assert (seen.headers.get("c") or seen.headers.get("cookie") or seen.target) == expected
    # These stand on the specification's table of examples alone: openapi-core cannot read them from a URL.
    if style not in ("label", "matrix", "spaceDelimited") and expected != "/x?R=1&G=2":
        assert getattr(read_back(spec, seen).parameters, place) == {"c": value}


@pytest.mark.parametrize(
    ("value", "segment"),
    [("..", "%2E%2E"), (".", "%2E"), ("a/b", "a%2Fb"), ("../é?#%2F", "..%2F%C3%A9%3F%23%252F")],
)
def test_a_path_value_stays_one_segment(api, value, segment):
    assert api.send(one("/a/{id}/b"), {"id": value}).target == f"/a/{segment}/b"


def test_values_that_would_change_the_request_are_refused(api):
    with api.client(one("/a/{id}", parameters=[parameter("X-Note", "header")])) as client:
        assert "cannot be empty" in client.call("op", {"id": ""}).text
        assert "line break" in client.call("op", {"id": "1", "X-Note": "a\r\nb: c"}).text
        assert "unknown name" in client.call("op", {"id": "1", "other": 1}).text
    assert not api.seen


def test_scalars_reserved_characters_and_json_in_a_query(api):
    parameters = [
        parameter("on", "query", {"type": "boolean"}),
        parameter("n", "query", INTEGER),
        parameter("none", "query", {**STRING, "nullable": True}),
        parameter("url", "query", allowReserved=True),
        {"name": "f[x]", "in": "query", "content": {"application/json": {"schema": COLOUR}}},
    ]
    arguments = {"on": False, "n": "7", "none": None, "url": "a/b&c#d", "f_x": {"R": 1}}
    seen = api.send(one("/x?beta=true#variant", parameters=parameters), arguments)
    assert seen.target == "/x?beta=true&on=false&n=7&url=a/b%26c%23d&f%5Bx%5D=%7B%22R%22%3A1%7D"


def test_equal_names_in_path_query_and_body(api):
    spec = posting(
        obj(id=STRING), path="/x/{id}", parameters=[parameter("id", "path"), parameter("id", "query")]
    )
    read = read_back(spec, api.send(spec, {"id__path": "p", "id__query": "q", "id": "b"}))
    assert (read.parameters.path, read.parameters.query, read.body) == ({"id": "p"}, {"id": "q"}, {"id": "b"})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (LIST, ["a"]),
        (STRING, "a"),
        ({"type": "boolean"}, False),
        ({"type": "object", "additionalProperties": INTEGER}, {"a": 1}),
        ({"oneOf": [obj(["a"], a=STRING), obj(["b"], b=STRING)]}, {"b": "x"}),
    ],
)
def test_a_body_that_has_no_fixed_properties_is_one_argument(api, schema, value):
    assert read_back(posting(schema), api.send(posting(schema), {"body": value})).body == value


def test_all_of_read_only_nullable_and_cycles(api):
    schemas = {
        "Id": {**INTEGER, "readOnly": True},
        "Base": obj(
            ["id"],
            id={**INTEGER, "readOnly": True},
            parent=ref("Id"),
            note={**STRING, "nullable": True, "enum": ["a", None]},
        ),
        "Node": {
            "allOf": [ref("Base"), obj(["name"], name=STRING, kids={"type": "array", "items": ref("Node")})]
        },
    }
    spec, tree = posting(ref("Node"), schemas=schemas), {"name": "a", "note": None, "kids": [{"name": "b"}]}
    with api.client(spec) as client:
        schema = client.list_tools()[0]["inputSchema"]
        assert (list(schema["properties"]), schema["required"]) == (["note", "name", "kids"], ["name"])
        assert (
            "kids[0].kids[0]" in client.call("op", {"name": "a", "kids": [{"name": "b", "kids": [{}]}]}).text
        )
    assert read_back(spec, api.send(spec, tree)).body == tree


def test_a_parent_that_lists_its_children(api):
    schemas = {
        "Pet": {**obj(kind=STRING), "oneOf": [ref("Cat")]},
        "Cat": {"allOf": [ref("Pet"), obj(["lives"], lives=INTEGER)]},
    }
    cat = {"kind": "cat", "lives": 9}
    assert api.send(posting(ref("Pet"), schemas=schemas), {"body": cat}).json == cat


def test_an_optional_body_is_left_out_or_whole(api):
    spec = posting(obj(["a"], a=STRING, b=STRING), required=False)
    seen = api.send(spec)
    assert (seen.body, seen.headers.get("content-type")) == (b"", None)
    with api.client(spec) as client:
        assert "a: is required along with b" in client.call("op", {"b": "x"}).text
    assert api.send(posting(obj(a=STRING))).json == {}


def test_a_form(api):
    encoding = {"deep": {"style": "deepObject", "explode": True}}
    spec = posting(obj(text=STRING, tags=LIST, deep=COLOUR), FORM, encoding=encoding)
    value = {"text": "a&b=é +", "tags": ["x", "y"], "deep": {"R": 1}}
    assert read_back(spec, api.send(spec, value)).body == value


def test_a_multipart_form_with_files(api):
    file = {"type": "string", "format": "binary"}
    spec = posting(obj(file=file, plain=file, n=STRING, tags=LIST, c=COLOUR), "multipart/form-data")
    given = {"n": "3", "tags": ["x", "y"], "c": {"R": 1}}
    seen = api.send(spec, {"file": 'data:image/png;name=a"b.png;base64,AP8', "plain": "hé", **given})
    assert read_back(spec, seen).body == {"file": b"\0\xff", "plain": "hé".encode(), **given}
    head = f"Content-Type: {seen.headers['content-type']}\r\n\r\n".encode()
    first = email.message_from_bytes(head + seen.body).get_payload(0)
    assert (first.get_filename(), first.get_content_type()) == ("a%22b.png", "image/png")


def test_raw_bodies(api):
    binary = posting({"type": "string", "format": "binary"}, "application/octet-stream")
    assert api.send(binary, {"body": "data:;base64,AP8="}).body == b"\0\xff"
    seen = api.send(posting(obj(a=STRING), "application/xml"), {"body": "<a/>"})
    assert (seen.headers["content-type"], seen.body) == ("application/xml", b"<a/>")


def test_swagger(api):
    def swagger(*parameters, **rest):
        paths = {"/x": {"post": operation(parameters=list(parameters), **rest)}}
        host = api.url.removeprefix("http://")
        return document(paths, "2.0", host=host, basePath="/v2/", schemes=["http"], definitions={"C": COLOUR})

    lists = [
        {"name": f, "in": "query", **LIST, "collectionFormat": f} for f in ("csv", "ssv", "tsv", "multi")
    ]
    body = {"name": "b", "in": "body", "schema": {"$ref": "#/definitions/C"}}
    arguments = {"R": 1, **{each["name"]: ["a", "b"] for each in lists}}
    patch = ["application/json-patch+json", "application/merge-patch+json"]
    seen = api.send(swagger(*lists, body, consumes=patch), arguments, base_url=None)
    assert seen.target == "/v2/x?csv=a,b&ssv=a%20b&tsv=a%09b&multi=a&multi=b"
    assert (seen.json, seen.headers["content-type"]) == ({"R": 1}, patch[1])
    assert api.send(swagger({"name": "t", "in": "formData", **LIST}), {"t": ["a", "b"]}).body == b"t=a,b"
    assert (
        b'filename="f.txt"'
        in api.send(swagger({"name": "f", "in": "formData", "type": "file"}), {"f": "x"}).body
    )


def test_servers_their_variables_and_base_url(api):
    variables = {"port": {"default": api.url.rpartition(":")[2]}, "v": {"default": "v1"}}
    spec = one() | {"servers": [{"url": "http://127.0.0.1:{port}/{v}/", "variables": variables}]}
    assert api.send(spec, base_url=None).target == "/v1/x"
    assert api.send(spec, base_url=None, server_variables={"v": "v2"}).target == "/v2/x"
    assert api.send(spec, base_url=f"{api.url}/other/").target == "/other/x"
    spec["paths"]["/x"]["get"]["servers"] = [{"url": f"{api.url}/own"}]
    assert api.send(spec, base_url=None).target == "/own/x"


def test_an_exploded_object_cannot_set_another_parameter(api):
    spec = one(parameters=[parameter("filter", "query", {"type": "object"}), parameter("tenant", "query")])
    with api.client(spec, query={"key": "k"}) as client:
        for name in ("Tenant", "key"):
            assert "a parameter of its own" in client.call("op", {"filter": {name: "x"}}).text
    assert not api.seen


def test_a_parent_with_a_discriminator_takes_its_childrens_properties(api):
    schemas = {
        "Pet": {**obj(kind=STRING), "discriminator": {"propertyName": "kind"}},
        "Cat": {"allOf": [ref("Pet"), obj(lives=INTEGER)]},
    }
    cat = {"kind": "Cat", "lives": 9}
    assert api.send(posting(ref("Pet"), schemas=schemas), cat).json == cat


def test_each_of_swaggers_files_is_a_part(api):
    files = {"name": "f", "in": "formData", "type": "array", "items": {"type": "file"}}
    spec = one(method="post", version="2.0", parameters=[files], consumes=["multipart/form-data"])
    assert api.send(spec, {"f": ["a", "b"]}).body.count(b"filename=") == 2
