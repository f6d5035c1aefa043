import csv

import pytest

from ferrule.cli.targets import load_app
from ferrule.testing import Client
from tests.support.needs import ROOT


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_DB", str(tmp_path / "shop.db"))
    return load_app(str(ROOT / "examples" / "refund_desk.py"))


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_an_order_is_refunded_only_after_a_yes_and_only_once(app, era):
    with Client(app, era=era, replicas=2) as client:
        assert client.call("refund", {"order_id": "A-1001"}, answers=[{"ok": False}]).is_error
        assert client.call("list_orders", {"status": "refunded"}).value == []
        paid = client.call("refund", {"order_id": " a-1001"}, answers=[{"ok": True}])
        assert paid.value == {"order_id": "A-1001", "amount": 92.1}
        assert client.call("show_order", {"order_id": "A-1001"}).value["status"] == "refunded"
        assert "already" in client.call("refund", {"order_id": "A-1001"}).text


@pytest.mark.parametrize("tasks", [True, False])
def test_the_export_survives_a_crash(app, tasks):
    with Client(app, tasks=tasks) as client:
        table = client.call("export_orders", {"seconds_each": 0}, crash_after="fetch").text
    assert [row["id"] for row in csv.DictReader(table.splitlines())] == ["A-1001", "A-1002", "A-1003"]


def test_a_client_with_no_forms_is_asked_by_link(app):
    with Client(app, can_answer=False, tasks=False) as client:
        asked = client.call("refund", {"order_id": "A-1002"})
        client.answer(asked, {"ok": True})
        task = {"task_id": asked.raw["structuredContent"]["task_id"]}
        assert client.call("wait_for_task", task).value == {"order_id": "A-1002", "amount": 129}
