"""deploy/nginx.conf, in front of real replicas."""

import re

import httpx2
import pytest

from chaos.fleet import Fleet
from tests.support import needs
from tests.support.wire import text

APP = """
from typing import Annotated
from pydantic import Field
from ferrule import App, Upload

app = App("tenants")

@app.tool
def whose(tenant: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Tenant_Id"})]) -> str:
    return tenant

@app.tool
def size(file: Upload) -> int:
    return file.size
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    needs.program("nginx")
    folder = tmp_path_factory.mktemp("balancer")
    (folder / "tenants.py").write_text(APP)
    store = {"MCP_STORE_URL": f"sqlite:///{folder / 'store.db'}"}
    with Fleet(folder, store, folder / "tenants.py").running() as fleet:
        yield fleet.url


def test_a_parameters_header_with_an_underscore_is_passed_on(url, connect):
    call = {"name": "whose", "arguments": {"tenant": "acme"}}
    assert text(connect(url).result("tools/call", call, {"Mcp-Param-Tenant_Id": "acme"})) == "acme"


def test_an_upload_may_be_larger_than_a_request(url, connect):
    wire = connect(url)
    question = wire.result("tools/call", {"name": "size"})["_meta"]["ferrule/question"]
    with httpx2.Client(trust_env=False, timeout=60) as browser:
        form = dict(
            re.findall(r'type="hidden" name="(.*?)" value="(.*?)"', browser.get(question["url"]).text)
        )
        assert browser.post(question["url"], data=form, files={"file": bytes(5_000_000)}).status_code == 200
    waited = wire.result(
        "tools/call", {"name": "wait_for_task", "arguments": {"task_id": question["task_id"]}}
    )
    assert text(waited) == "5000000"
