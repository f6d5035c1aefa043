"""The console's pages about the server: its workers, its sign-ins and its catalogue."""

from starlette.responses import Response

from ferrule.catalog.cost import compact_size, tokens_in
from ferrule.catalog.entry import Entry
from ferrule.console.operator.visit import OperatorVisit
from ferrule.runs.access import is_visible
from ferrule.runs.tasks.activity import IDLE_SECONDS, live_workers

MAX_ROWS = 200
"""Of sign-ins, or of one kind of entry. A search finds the rest."""


async def workers(visit: OperatorVisit) -> Response:
    """Each process that runs tasks, and the queue that they share."""
    store = await visit.console.tasks.store()
    return visit.show(
        "workers",
        workers=await live_workers(store),
        queue=await store.queue_stats() if visit.tenant is None else None,
        silent_after=IDLE_SECONDS * 1.5,
    )


async def sign_ins(visit: OperatorVisit) -> Response:
    """List sign-ins, or revoke one user's."""
    known, query = visit.sign_ins, visit.request.query_params
    revoked = None
    if known is not None and visit.request.method == "POST":
        user = (await visit.form()).get("user", "").strip()
        subjects = {each.subject for each in await known.list(user)}
        tenants = {each.tenant for each in await known.list() if each.subject in subjects}
        if not tenants or (visit.tenant is not None and visit.tenant not in tenants):
            raise visit.stop(404, "Nothing was revoked", "That user has no sign-in.")
        if visit.tenant is not None and len(tenants) > 1:
            text = "That user is signed in to another tenant too. Use the command ferrule sign-ins revoke."
            raise visit.stop(409, "Nothing was revoked", text)
        revoked = await known.revoke(user, by=visit.person)
    search = query.get("q", "").strip()
    found = [
        each
        for each in (await known.list() if known else ())
        if visit.tenant in (None, each.tenant)
        and search.casefold() in f"{each.subject} {each.email or ''}".casefold()
    ]
    return visit.show("sign_ins", sign_ins=found[:MAX_ROWS], total=len(found), search=search, revoked=revoked)


async def tools(visit: OperatorVisit) -> Response:
    """The catalogue, with what each tool's definition costs a model."""
    access, search = visit.console.tasks.access, visit.request.query_params.get("q", "").strip()
    if visit.console.app_runs:
        await access.catalog.load()
    summary = access.summary
    entries = [e for e in summary.entries if visit.tenant is None or is_visible(e, visit.person)]
    sizes = {e.name: compact_size(access.listing(e, modern=True)) for e in entries if e.kind == "tool"}
    listed = [sizes[tool.name] for tool in summary.lists["tools"] if tool.name in sizes]
    found = [e for e in entries if search.casefold() in f"{e.name} {_description(e)}".casefold()]
    found_tools = sorted((e for e in found if e.kind == "tool"), key=lambda tool: -sizes[tool.name])
    others = [entry for entry in found if entry.kind != "tool"]
    return visit.show(
        "tools",
        tools=[(tool, tokens_in(sizes[tool.name])) for tool in found_tools[:MAX_ROWS]],
        others=others[:MAX_ROWS],
        description=_description,
        cut=max(len(found_tools), len(others)) > MAX_ROWS and MAX_ROWS,
        listed=len(listed),
        tokens=tokens_in(sum(listed)),
        search=search,
    )


def _description(entry: Entry) -> str:
    return str(entry.listing(True).get("description") or "")
