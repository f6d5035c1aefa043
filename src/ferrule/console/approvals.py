"""The page on which a second person approves or refuses, and their inbox."""

import contextlib
import dataclasses
import json
import re

from starlette.responses import Response

from ferrule import audit
from ferrule.console.visits import Visit
from ferrule.runs.approvals import MAX_COMMENT, ApprovalRequest, Approvals, is_own, may_see, name_of

MAX_INBOX = 200
MAX_SCOPES_ASKED = 10

# These show nothing, or reorder their neighbours. The joiners, which some scripts need, are not among them.
_INVISIBLE = re.compile(r"[\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e007f]")


@dataclasses.dataclass
class ApprovalPages:
    """A request exists only for the approvers of its tenant, and for the person who made it."""

    approvals: Approvals

    async def inbox(self, visit: Visit) -> Response:
        """The requests that wait for this person, oldest first."""
        links = self.approvals.links
        person = await visit.require_sign_in(links.path("approvals"))
        found: list[ApprovalRequest] = []
        lacking: set[str] = set()
        async with contextlib.aclosing(self.approvals.of_others(person)) as requests:
            async for request in requests:
                if len(found) > MAX_INBOX:
                    break
                if not may_see(request, person):
                    lacking.add(request.scope)
                elif await self.approvals.is_open(request):
                    found.append(request)
        if lacking:
            await visit.require_sign_in(links.path("approvals"), *sorted(lacking)[:MAX_SCOPES_ASKED])
        return visit.render(
            "inbox.html",
            requests=sorted(found[:MAX_INBOX], key=lambda request: request.asked_at),
            more=len(found) > MAX_INBOX,
            name_of=name_of,
        )

    async def one(self, visit: Visit) -> Response:
        """Show a request, or take its decision."""
        approvals, approval_id = self.approvals, visit.request.path_params["approval"].lower()
        request = await approvals.find(approval_id) if visit.browsers else None
        scopes = [request.scope] if request else []
        person = await visit.require_sign_in(approvals.links.path("approvals", approval_id), *scopes)
        if request is None or not may_see(request, person):
            if request is not None:
                audit.record("refused", person, approval=request.id, task_id=request.task_id)
            text = "It has expired, or your account is not one of its approvers."
            raise visit.stop(404, "There is no such request for you", text)

        status, is_open, own = 200, await approvals.is_open(request), is_own(request, person)
        if visit.request.method == "POST":
            form = await visit.form()
            choice, comment = form.get("decision"), form.get("comment", "").replace("\r\n", "\n").strip()
            if own:
                audit.record("refused", person, approval=request.id, task_id=request.task_id)
                status = 403
            elif choice not in ("approve", "refuse") or len(comment) > MAX_COMMENT:
                text = f"Choose Approve or Refuse, with a comment of at most {MAX_COMMENT} characters."
                raise visit.stop(422, "Nothing was decided", text)
            elif is_open and await approvals.decide(request, person, choice == "approve", comment):
                return visit.pages.redirect(request.id)
            else:
                status = 409
        return visit.render(
            "approval.html",
            status,
            approval=request,
            arguments={name: _as_text(value) for name, value in request.arguments.items()},
            decision=await approvals.decision(request),
            is_open=is_open,
            own=own,
            too_late=status == 409,
            inbox_url=approvals.links.url({}, "approvals"),
            max_comment=MAX_COMMENT,
            name_of=name_of,
        )


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)
