"""A refund desk on SQLite: look orders up, refund one after a confirmation, export them all.

ferrule run examples/refund_desk.py --transport http
"""

import asyncio
import csv
import io
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import BaseModel, Field

from ferrule import App, Context, Depends, NotFound, ToolError

app = App("refund-desk", version="1.0", instructions="Look up orders, and refund one when asked to.")

Status = Literal["paid", "refunded"]


class Line(BaseModel):
    item: str
    quantity: int
    amount: float


class Order(BaseModel):
    id: str
    customer: str
    status: Status
    total: float
    lines: list[Line]


class Receipt(BaseModel):
    order_id: str
    amount: float


class Confirm(BaseModel):
    ok: bool = Field(title="Yes, refund it")


SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, customer TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS lines (order_id, item, quantity, cents, PRIMARY KEY (order_id, item));
CREATE TABLE IF NOT EXISTS refunds (order_id TEXT PRIMARY KEY, idempotency_key TEXT NOT NULL);
INSERT OR IGNORE INTO orders VALUES ('A-1001', 'Ada'), ('A-1002', 'Grace'), ('A-1003', 'Linus');
INSERT OR IGNORE INTO lines VALUES
    ('A-1001', 'Chisel', 2, 4800), ('A-1001', 'Mallet', 1, 3150), ('A-1001', 'Brass ferrule', 6, 1260),
    ('A-1002', 'Hand plane', 1, 12900), ('A-1003', 'Rasp', 3, 5400), ('A-1003', 'Beeswax', 1, 750);
"""


class Shop:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as db:
            db.executescript(SCHEMA)

    def query(self, sql: str, *values: str) -> list[tuple]:
        with closing(sqlite3.connect(self.path)) as db, db:
            return db.execute(sql, values).fetchall()

    def order_ids(self) -> list[str]:
        return [order_id for (order_id,) in self.query("SELECT id FROM orders ORDER BY id")]

    def order(self, order_id: str) -> Order:
        order_id = order_id.strip().upper()
        if not (found := self.query("SELECT customer FROM orders WHERE id = ?", order_id)):
            raise NotFound(f"There is no order {order_id}.")
        rows = self.query(
            "SELECT item, quantity, cents FROM lines WHERE order_id = ? ORDER BY cents DESC", order_id
        )
        return Order(
            id=order_id,
            customer=found[0][0],
            status="refunded" if self.query("SELECT 1 FROM refunds WHERE order_id = ?", order_id) else "paid",
            total=sum(cents for *_, cents in rows) / 100,
            lines=[Line(item=item, quantity=quantity, amount=cents / 100) for item, quantity, cents in rows],
        )

    def pay_back(self, order: Order, idempotency_key: str) -> Receipt:
        """Like a payment provider, this takes the same key twice as one payment."""
        self.query("INSERT OR IGNORE INTO refunds VALUES (?, ?)", order.id, idempotency_key)
        if not self.query(
            "SELECT 1 FROM refunds WHERE order_id = ? AND idempotency_key = ?", order.id, idempotency_key
        ):
            raise ToolError(f"Order {order.id} is already refunded.")
        return Receipt(order_id=order.id, amount=order.total)


def open_shop() -> Shop:
    return Shop(Path(os.environ.get("SHOP_DB") or platformdirs.user_state_path("refund-desk") / "shop.db"))


TheShop = Annotated[Shop, Depends(open_shop, scope="process")]


@app.tool(read_only=True)
def list_orders(shop: TheShop, status: Status | None = None) -> list[Order]:
    """List the orders.

    Args:
        status: Only orders in this state.
    """
    return [order for order in map(shop.order, shop.order_ids()) if status in (None, order.status)]


@app.tool(read_only=True, view="order_view.html")
def show_order(order_id: str, shop: TheShop) -> Order:
    """Show one order and what is in it."""
    return shop.order(order_id)


@app.tool(destructive=True, durable=True, ask_first=True)
async def refund(order_id: str, ctx: Context, shop: TheShop) -> Receipt:
    """Refund an order in full, once the user agrees."""
    order = await ctx.step("look up", shop.order, order_id)
    if order.status == "refunded":
        raise ToolError(f"Order {order.id} is already refunded.")
    if not (await ctx.ask(Confirm, f"Refund {order.total:.2f} to {order.customer}?")).ok:
        raise ToolError("The user said no. Nothing was refunded.")

    def pay() -> Receipt:
        return shop.pay_back(order, ctx.idempotency_key)

    receipt = await ctx.step("pay", pay)
    await app.resource_updated(f"orders://{order.id}")
    return receipt


@app.tool(task="optional", durable=True, read_only=True)
async def export_orders(
    ctx: Context, shop: TheShop, seconds_each: Annotated[float, Field(ge=0, le=60)] = 2
) -> str:
    """Export every order as CSV. Kill the server midway: after a restart it goes on where it was.

    Args:
        seconds_each: How long the archive that this stands in for takes per order.
    """

    async def fetch(order_id: str) -> Order:
        await asyncio.sleep(seconds_each)
        return await asyncio.to_thread(shop.order, order_id)

    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["id", "customer", "status", "total"])
    order_ids = await ctx.step("list", shop.order_ids)
    for done, order_id in enumerate(order_ids, 1):
        order = await ctx.step("fetch", fetch, order_id)
        writer.writerow([order.id, order.customer, order.status, f"{order.total:.2f}"])
        await ctx.progress(done, len(order_ids), f"Exported {order_id}")
    return table.getvalue()


@app.resource("orders://{order_id}", mime_type="application/json", subscribable=True)
def order_record(order_id: str, shop: TheShop) -> Order:
    """One order, as JSON."""
    return shop.order(order_id)


@app.prompt
def apology(order_id: str, tone: Literal["warm", "formal"] = "warm") -> str:
    """Draft a note to a customer about a refund."""
    return f"Read orders://{order_id}, then write the customer a {tone} note about their refund."


if __name__ == "__main__":
    app.run()
