import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.sources import jsonc

AWKWARD = st.sampled_from(["//", "/* x */", ",}", '"', "\\", "é", "servers", "a", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | AWKWARD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=8,
)
GAPS = st.sampled_from(["", " ", "\n", "\r\n\t", ' // NOTE "a": {,\n', "/* NOTE }, // */", "\n/*\nNOTE\n*/ "])


def typed(draw, value):
    """The value as a person might have typed it."""
    if isinstance(value, dict):
        items = [draw(GAPS) + json.dumps(k) + draw(GAPS) + ":" + typed(draw, v) for k, v in value.items()]
    elif isinstance(value, list):
        items = [typed(draw, item) for item in value]
    else:
        return draw(GAPS) + json.dumps(value, ensure_ascii=False) + draw(GAPS)
    comma = "," if items and draw(st.booleans()) else ""
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return draw(GAPS) + opening + ",".join(items) + comma + draw(GAPS) + closing + draw(GAPS)


@given(st.data(), st.dictionaries(AWKWARD, VALUES, max_size=3), st.dictionaries(AWKWARD, VALUES), VALUES)
def test_adding_a_server_only_inserts_text(data, others, servers, entry):
    document = {**others, "servers": servers}
    before = typed(data.draw, document)
    assert jsonc.loads(before) == document

    after = jsonc.assign(before, ["servers", "new"], entry)

    assert jsonc.loads(after) == {**others, "servers": {**servers, "new": entry}}
    remaining = iter(after)
    assert all(character in remaining for character in before if not character.isspace())
    assert after.count("NOTE") == before.count("NOTE")


@given(st.data(), st.dictionaries(AWKWARD, VALUES, max_size=4), AWKWARD, VALUES)
def test_any_key_can_be_set(data, document, key, value):
    after = jsonc.assign(typed(data.draw, document), [key], value)
    assert jsonc.loads(after) == {**document, key: value}


@given(st.dictionaries(AWKWARD, VALUES, max_size=3), st.sampled_from([None, 2, 4, "\t"]))
def test_strict_json_stays_strict(document, indent):
    after = jsonc.assign(json.dumps(document, indent=indent), ["list", "new"], {"args": ["x"]})
    assert json.loads(after) == {**document, "list": {"new": {"args": ["x"]}}}


def test_a_comment_stays_on_its_line_and_the_indent_is_kept():
    before = '{\n\t"servers": {\n\t\t"a": {} // mine\n\t}\n}\n'
    assert jsonc.assign(before, ["servers", "b"], {"c": 1}) == (
        '{\n\t"servers": {\n\t\t"a": {}, // mine\n\t\t"b": {\n\t\t\t"c": 1\n\t\t}\n\t}\n}\n'
    )


def test_the_last_of_two_equal_keys_is_changed():
    assert json.loads(jsonc.assign('{"s": {"a": 1}, "s": {"b": 2}}', ["s", "c"], 3)) == {
        "s": {"b": 2, "c": 3}
    }


@pytest.mark.parametrize("text", ["", " \n", "// nothing yet", "/* nothing */\r\n"])
def test_a_file_with_no_value_counts_as_empty(text):
    after = jsonc.assign(text, ["a"], 1)
    assert after.startswith(text)
    assert jsonc.loads(after) == {"a": 1}


@pytest.mark.parametrize(
    "text", ['{"a": 1} /* open', '{"a": "open', "{'a': 1}", '{"a": 1,,}', "{,}", "{} {}"]
)
def test_broken_text_is_refused(text):
    with pytest.raises(json.JSONDecodeError):
        jsonc.loads(text)
