"""The app that the official conformance runner expects. It uses Ferrule's public API only."""

import asyncio
import base64
import io
import wave
from typing import Annotated, Literal

from mcp import MCPError
from pydantic import BaseModel, Field

from ferrule import App, Audio, Context, Declined, File, Image, InputRequiredResult, Message, ToolError

app = App("conformance", version="1.0", list_changed=True)
app.skills("skills")

PIXEL = Image(
    base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
    ),
    mime_type="image/png",
)

# Tools


@app.tool
def test_simple_text():
    """Return text."""
    return "This is a simple text response for testing."


@app.tool
def test_image_content():
    """Return an image."""
    return PIXEL


@app.tool
def test_audio_content():
    """Return a moment of silence."""
    sound = io.BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(16))
    return Audio(sound.getvalue(), mime_type="audio/wav")


@app.tool
def test_embedded_resource():
    """Return an embedded resource."""
    return File(
        "This is an embedded resource content.", uri="test://embedded-resource", mime_type="text/plain"
    )


@app.tool
def test_multiple_content_types():
    """Return text, an image and a resource."""
    data = File(
        '{"test":"data","value":123}', uri="test://mixed-content-resource", mime_type="application/json"
    )
    return ["Multiple content types test:", PIXEL, data]


@app.tool
def test_error_handling():
    """Fail."""
    raise ToolError("This tool intentionally returns an error for testing")


@app.tool
@app.tool(name="test_logging_tool")
async def test_tool_with_logging(ctx: Context):
    """Log three messages."""
    for message in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        await ctx.log("info", message)
        await asyncio.sleep(0.05)
    return "Logged."


@app.tool
async def test_tool_with_progress(ctx: Context):
    """Report progress three times."""
    for done in (0, 50, 100):
        await ctx.progress(done, 100)
        await asyncio.sleep(0.05)
    return "Done."


@app.tool
def greet(name: str):
    """Say hello."""
    return f"Hello, {name}!"


@app.tool
def test_custom_header(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    """Take an argument that is mirrored in a header."""
    return region


@app.tool(
    input_schema={
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {
            "address": {
                "$anchor": "addressDef",
                "type": "object",
                "properties": {"street": {"type": "string"}, "city": {"type": "string"}},
            }
        },
        "properties": {
            "name": {"type": "string"},
            "address": {"$ref": "#/$defs/address"},
            "contactMethod": {"type": "string", "enum": ["phone", "email"]},
            "phone": {"type": "string"},
            "email": {"type": "string"},
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    }
)
def json_schema_2020_12_tool(**contact):
    """Tool with JSON Schema 2020-12 features"""
    return contact


@app.tool
def test_trigger_tool_change():
    """Change the list of tools."""
    app.tool(greet, name="passing_tool")
    app.remove_tool("passing_tool")
    return "Changed."


@app.tool
def test_trigger_prompt_change():
    """Change the list of prompts."""
    app.prompt(test_simple_prompt, name="passing_prompt")
    app.remove_prompt("passing_prompt")
    return "Changed."


# Resources and prompts


@app.resource("test://static-text", mime_type="text/plain")
def static_text():
    """Text."""
    return "This is the content of the static text resource."


@app.resource("test://static-binary", mime_type="image/png")
def static_binary():
    """Bytes."""
    return PIXEL.data


@app.resource("test://template/{id}/data", mime_type="application/json")
def template_data(id: str):
    """Data for an id."""
    return {"id": id, "templateTest": True, "data": f"Data for ID: {id}"}


@app.resource("test://watched-resource", mime_type="text/plain", subscribable=True)
def watched_resource():
    """Text that can be subscribed to."""
    return "Watched."


@app.prompt
def test_simple_prompt():
    """A prompt with no arguments."""
    return "This is a simple prompt for testing."


@app.prompt
def test_prompt_with_arguments(arg1: str, arg2: str):
    """A prompt with two arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@app.completion(test_prompt_with_arguments, "arg1")
def places(value):
    return [place for place in ("paris", "park", "party") if place.startswith(value)]


@app.prompt
def test_prompt_with_embedded_resource(resourceUri: str):
    """A prompt that embeds a resource."""
    embedded = File("Embedded resource content for testing.", uri=resourceUri, mime_type="text/plain")
    return [Message(embedded), "Please process the embedded resource above."]


@app.prompt
def test_prompt_with_image():
    """A prompt with an image."""
    return [Message(PIXEL), "Please analyze the image above."]


# Questions


class Name(BaseModel):
    name: str


class Color(BaseModel):
    color: str


class Agreement(BaseModel):
    ok: bool


class Setting(BaseModel):
    context: str


class Account(BaseModel):
    username: str = Field(description="User's response")
    email: str = Field(description="User's email address")


class Profile(BaseModel):
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


def form(key, message, properties, state=None):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    request = {"method": "elicitation/create", "params": {"message": message, "requestedSchema": schema}}
    return InputRequiredResult(input_requests={key: request}, request_state=state)


@app.tool
async def test_sampling(prompt: str, ctx: Context):
    """Ask the client's model."""
    return f"LLM response: {(await ctx.sample(prompt, max_tokens=100)).content.text}"


@app.tool
async def test_elicitation(message: str, ctx: Context):
    """Ask the user."""
    try:
        return f"User response: action=accept, content={await ctx.ask(Account, message)}"
    except Declined as declined:
        return f"User response: action={declined.action}"


@app.tool
async def test_elicitation_sep1034_defaults(ctx: Context):
    """Ask with a default in every field."""
    return f"Elicitation completed: action=accept, content={await ctx.ask(Profile, 'Your profile?')}"


@app.tool
def test_elicitation_sep1330_enums(ctx: Context):
    """Ask with every shape of enum, by hand, since one of them is deprecated."""
    if answer := (ctx.input_responses or {}).get("choices"):
        return f"Elicitation completed: action={answer.action}, content={answer.content}"
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    properties = {
        "untitledSingle": plain,
        "titledSingle": {"type": "string", "oneOf": titled},
        "legacyEnum": {
            "type": "string",
            "enum": ["opt1", "opt2", "opt3"],
            "enumNames": ["One", "Two", "Three"],
        },
        "untitledMulti": {"type": "array", "items": plain},
        "titledMulti": {"type": "array", "items": {"anyOf": titled}},
    }
    return form("choices", "Choose.", properties)


@app.tool
async def test_input_required_result_elicitation(ctx: Context):
    """Ask for a name."""
    # One scenario answers before it is asked. `ctx.ask` never takes such an answer, so read it raw.
    if "requestState" not in ctx.params and (
        early := (ctx.params.get("inputResponses") or {}).get("user_name")
    ):
        return f"Hello, {early['content']['name']}!"
    return f"Hello, {(await ctx.ask(Name, 'What is your name?', key='user_name')).name}!"


@app.tool
@app.tool(name="test_missing_capability")
async def test_input_required_result_sampling(ctx: Context):
    """Ask the client's model."""
    answer = await ctx.sample("What is the capital of France?", max_tokens=100, key="capital_question")
    return answer.content.text


@app.tool
async def test_input_required_result_list_roots(ctx: Context):
    """Ask for the client's roots."""
    return "Roots: " + ", ".join(str(root.uri) for root in await ctx.roots(key="client_roots"))


@app.tool
def test_input_required_result_request_state(ctx: Context):
    """Carry a state of the handler's own."""
    if ctx.request_state == "asked" and ctx.input_responses:
        return "state-ok"
    return form("confirm", "Please confirm", {"ok": {"type": "boolean"}}, state="asked")


@app.tool
async def test_input_required_result_multiple_inputs(ctx: Context):
    """Ask three things in one round."""
    user, greeting, roots = await asyncio.gather(
        ctx.ask(Name, "What is your name?", key="user_name"),
        ctx.sample("Generate a greeting", max_tokens=50, key="greeting"),
        ctx.roots(key="client_roots"),
    )
    return f"{greeting.content.text} {user.name}, with {len(roots)} roots"


@app.tool
async def test_input_required_result_multi_round(ctx: Context):
    """Ask in two rounds."""
    user = await ctx.ask(Name, "Step 1: What is your name?", key="step1")
    liking = await ctx.ask(Color, "Step 2: What is your favorite color?", key="step2")
    return f"{user.name} likes {liking.color}"


@app.tool
@app.tool(name="test_streaming_elicitation")
async def test_input_required_result_tampered_state(ctx: Context):
    """Ask for agreement."""
    return str((await ctx.ask(Agreement, "Agreed?")).ok)


@app.tool
async def test_input_required_result_capabilities(ctx: Context):
    """Ask only what the client can answer."""
    user, greeting = await asyncio.gather(
        ctx.ask(Name, "What is your name?", fallback=None), ctx.sample("Generate a greeting", fallback=None)
    )
    return f"{greeting} {user}"


@app.prompt
async def test_input_required_result_prompt(ctx: Context):
    """A prompt that asks."""
    return (await ctx.ask(Setting, "What context should the prompt use?", key="user_context")).context


# Tasks


@app.tool(task="optional")
async def slow_compute(seconds: float = 0, label: str = ""):
    """Wait, then return."""
    await asyncio.sleep(seconds)
    return f"Computed {label}"


@app.tool(task="required")
async def failing_job():
    """End with a tool error."""
    await asyncio.sleep(1)
    raise ToolError("The job failed.")


@app.tool(task="optional")
async def protocol_error_job():
    """End with a protocol error."""
    raise MCPError(-32603, "The job broke.")


@app.tool(task="optional")
async def confirm_delete(filename: str, ctx: Context):
    """Ask once."""
    return f"Deleted {filename}" if await ctx.confirm(f"Delete {filename}?") else f"Kept {filename}"


@app.tool(task="optional")
async def multi_input(ctx: Context):
    """Ask two things at once."""
    user, sure = await asyncio.gather(ctx.ask(Name, "Name?"), ctx.confirm("Sure?"))
    return f"{user.name}: {sure}"


@app.tool(task="required", ask_first=True)
async def test_tool_with_task(ctx: Context):
    """Ask, then go on as a task."""
    user = await ctx.ask(Name, "What is your name?", key="user_name")
    await ctx.become_task()
    return f"Hello, {user.name}!"
