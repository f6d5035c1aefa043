import enum
from datetime import date, datetime
from typing import Annotated, Literal

import pytest
from pydantic import AnyUrl, BaseModel, Field
from starlette.responses import RedirectResponse

from ferrule import App, Context, SignIn
from tests.support.servers import in_thread
from tests.support.sign_in import SECRET, FakeProvider


class Speed(enum.Enum):
    slow = "slow"
    fast = "fast"


class Shipping(BaseModel):
    name: str = Field(min_length=2, description="As it is on the door")
    postcode: str = Field(pattern=r"^\d{5}$")
    boxes: int = Field(1, ge=1, le=9)
    weight: float | None = None
    fragile: bool
    speed: Speed = Speed.slow
    country: Literal["AT", "BE", "CH", "DE", "DK", "ES", "FR"] = "DE"
    extras: list[Literal["wrap", "card"]] = ["card"]
    day: date | None = None
    pick_up: datetime | None = None
    site: AnyUrl | None = None
    notes: Annotated[str, Field(max_length=500)] = ""


@pytest.fixture
def app():
    app = App("refund-desk")
    app.paid, app.posted = [], []
    app.on_approval(app.posted.append)

    @app.tool(durable=True)
    async def ship(ctx: Context, message: str = "Where should it go?") -> Shipping:
        return await ctx.ask(Shipping, message)

    @app.tool(durable=True, once_per=["order"])
    async def refund(order: str, ctx: Context, amount: int = 40, note: str = "") -> str:
        if amount <= 500 and not await ctx.confirm(f"Refund {amount} for {order}?"):
            return "Kept"
        by = "nobody"
        if amount > 500:
            approver = await ctx.approval(f"Refund {amount} for {order}?", scope="approve", timeout=3600)
            by = approver.subject
        await ctx.step("pay", app.paid.append, order)
        return f"Refunded, approved by {by}"

    return app


class Provider(FakeProvider):
    """Signs in whoever `user` is, with no page of its own."""

    user = None

    async def _answer(self, request):
        if request.url.path == "/authorize":
            return RedirectResponse(self.approve(str(request.url), self.user), 303)
        return await super()._answer(request)


@pytest.fixture
def provider():
    provider = Provider()
    with in_thread(provider.asgi):
        yield provider


@pytest.fixture
def sign_in(provider):
    scopes = {"approve": ["groups=finance"], "ferrule:operate": ["groups=finance"]}
    return SignIn(
        issuer=provider.issuer, client_id="desk", client_secret=SECRET, allow=["@example.com"], scopes=scopes
    )
