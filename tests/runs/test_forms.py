import enum
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, NotRequired, TypedDict
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AnyUrl, BaseModel, Field, create_model

from ferrule import App, Context, DefinitionError
from ferrule.runs.forms import form_schema, read_form
from tests.support.wire import ASKABLE, text


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


Titled = Annotated[Literal["r"], Field(title="Red")] | Annotated[Literal["b"], Field(title="Blue")]
TITLED = [{"const": "r", "title": "Red"}, {"const": "b", "title": "Blue"}]
COLOUR = {"type": "string", "enum": ["red", "blue"]}
NAMED = {"enum": ["r", "b"], "enumNames": ["Red", "Blue"]}


@pytest.fixture
def asking(serve, connect):
    """`asking(model)` returns a function that plays one round of a tool that asks for the model."""

    def start(model):
        app = App("forms")

        @app.tool
        async def fill(ctx: Context) -> str:
            return repr(await ctx.ask(model, "Well?", key="form"))

        wire = connect(serve(app), capabilities=ASKABLE)
        return lambda **params: wire.result("tools/call", {"name": "fill", **params})

    return start


FIELDS = {
    "full_name": (
        Annotated[str, Field(min_length=1, pattern="^A", description="Yours.")],
        {"type": "string", "title": "Full name", "description": "Yours.", "minLength": 1},
    ),
    "age": (
        Annotated[int, Field(gt=0, le=9, title="Years")],
        {"type": "integer", "title": "Years", "minimum": 1, "maximum": 9},
    ),
    "price": ((Decimal, Decimal("1.5")), {"type": "number", "default": 1.5}),
    "ok": ((bool, False), {"type": "boolean", "default": False}),
    "day": ((date | None, None), {"type": "string", "format": "date"}),
    "site": (AnyUrl | None, {"type": "string", "format": "uri", "minLength": 1}),
    "id": (UUID, {"type": "string"}),
    "colour": ((Colour, Colour.RED), COLOUR | {"default": "red"}),
    "only": (Literal["yes"], {"type": "string", "enum": ["yes"]}),
    "titled": (Titled, {"type": "string", "oneOf": TITLED}),
    "named": (Annotated[str, Field(json_schema_extra=NAMED)], {"type": "string", **NAMED}),
    "several": (
        Annotated[set[Colour], Field(max_length=2)],
        {"type": "array", "items": COLOUR, "maxItems": 2},
    ),
    "many": ((list[Titled], ["r"]), {"type": "array", "items": {"anyOf": TITLED}, "default": ["r"]}),
}
Everything = create_model(
    "Everything", __doc__="Not shown.", **{name: row[0] for name, row in FIELDS.items()}
)


def test_a_form_has_only_what_the_specification_allows(asking):
    schema = asking(Everything)()["inputRequests"]["form"]["params"]["requestedSchema"]
    assert schema == {
        "type": "object",
        "properties": {name: {"title": name.capitalize()} | row[1] for name, row in FIELDS.items()},
        "required": ["full_name", "age", "id", "only", "titled", "named", "several"],
    }


class Defaults(BaseModel):
    ok: bool = True
    count: int = 1
    note: str | None = None
    pick: Annotated[str, Field(json_schema_extra={"oneOf": TITLED})] = "r"


def accept(play, asked, **content):
    return play(requestState=asked["requestState"], inputResponses={"form": {"action": "accept", **content}})


@pytest.mark.parametrize("content", [None, {}, {"ok": None}, {"count": ""}])
def test_an_empty_answer_to_a_form_with_nothing_required_gives_the_defaults(asking, content):
    play = asking(Defaults)
    done = accept(play, play(), **({} if content is None else {"content": content}))
    assert text(done) == repr(Defaults())


def test_an_empty_answer_to_a_form_with_a_required_field_is_asked_again(asking):
    play = asking(create_model("Name", name=str))
    assert accept(play, play(), content={})["resultType"] == "input_required"


@pytest.mark.parametrize("content", [{"other": 1}, {"ok": "maybe"}, {"pick": "g"}])
def test_an_invalid_answer_is_not_consent(asking, content):
    play = asking(Defaults)
    again = accept(play, play(), content=content)
    assert again["resultType"] == "input_required"
    assert "ok=False" in text(accept(play, again, content={"ok": False}))


def test_a_form_with_no_fields_needs_no_content(asking):
    play = asking(create_model("Nothing"))
    assert text(accept(play, play())) == "Nothing()"


@dataclass
class Visit:
    day: date
    guests: int | None
    colours: list[Colour]


class Note(TypedDict):
    text: str
    stars: NotRequired[int]


def test_dataclasses_and_typed_dicts_are_forms_and_blank_fields_are_omitted():
    answer = {"day": "2026-01-02", "guests": "", "colours": ["red"], "extra": 1}
    assert read_form(Visit, answer) == Visit(date(2026, 1, 2), None, [Colour.RED])
    assert form_schema(Note)["required"] == ["text"]
    assert read_form(Note, {"text": "[1]", "stars": "4"}) == {"text": "[1]", "stars": 4}


@pytest.mark.parametrize("hint", [Defaults, list[str], dict[str, int], int | str, Literal[1, 2]])
def test_a_field_that_a_form_cannot_show_is_named(hint):
    with pytest.raises(DefinitionError, match="form 'Odd': a form cannot ask for field 'odd'"):
        form_schema(create_model("Odd", odd=hint))


def test_a_bare_type_is_not_a_form():
    with pytest.raises(DefinitionError, match="no named fields"):
        form_schema(bool)


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())


@given(VALUES | st.dictionaries(st.sampled_from(list(Defaults.model_fields)), VALUES | st.lists(VALUES)))
def test_any_content_gives_a_model_or_a_value_error(content):
    try:
        assert isinstance(read_form(Defaults, content), Defaults)
    except ValueError as error:
        assert str(error).startswith(("the answer", "answer.", *Defaults.model_fields))
