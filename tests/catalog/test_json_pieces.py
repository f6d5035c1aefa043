"""The pieces of a value's JSON add up to the whole."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from ferrule.catalog import json_pieces

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=20,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(VALUES, st.booleans())
def test_the_pieces_are_the_json_of_the_value_and_leave_it_as_it_was(value, ensure_ascii):
    whole = to_json(copy.deepcopy(value), ensure_ascii=ensure_ascii, inf_nan_mode="null")
    with pytest.MonkeyPatch.context() as small:
        small.setattr(json_pieces, "PIECE", 2)
        small.setattr(json_pieces, "_ITEMS", 2)
        assert b"".join(json_pieces.pieces(value, ensure_ascii=ensure_ascii)) == whole
    assert to_json(value, ensure_ascii=ensure_ascii, inf_nan_mode="null") == whole
