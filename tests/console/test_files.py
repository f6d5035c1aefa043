"""Uploads and downloads."""

import asyncio
import base64
import hashlib
import random
import tempfile
from pathlib import Path

import httpx2
import psutil
import pytest

from ferrule import App, Caller, Context, Declined, File, Upload
from ferrule.catalog.upload import safe_name
from ferrule.testing import Client
from tests.support.browser import launched
from tests.support.wire import eventually, text

app = App("files")


@app.tool
async def describe(scan: Upload, ctx: Context, extra: Upload | None = None) -> str:
    async def digest(file):
        state = hashlib.sha256()
        async for piece in file.stream():
            state.update(piece)
        return state.hexdigest()

    return f"{scan.name} {scan.mime_type} {scan.size} {await ctx.step('digest', digest, scan)} {extra}"


@app.tool
def first_line(table: Upload) -> str:
    with table.open() as file:
        return file.readline().decode()


@app.tool
def export(megabytes: int, name: str = "report.html") -> File:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.html")
        with path.open("wb") as file:
            file.writelines(random.Random(n).randbytes(1_000_000) for n in range(megabytes))
        return File(path, uri=f"file:///{name}")


def sha(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("given", "described"),
    [
        (
            f"data:image/png;name=a%20b.png;base64,{base64.b64encode(b'hello').decode()}",
            "a b.png image/png 5",
        ),
        (" DATA:Text/CSV;NAME=..%2F..%2Fetc%2Fpasswd;BASE64,aGVs\r\nbG8", "passwd text/csv 5"),
        ("data:,hel%6Co", "file text/plain 5"),
    ],
)
def test_a_small_file_comes_inline(given, described):
    with Client(app) as client:
        assert client.call("describe", {"scan": given}).text == f"{described} {sha(b'hello')} None"


@pytest.mark.parametrize(
    "given", ["/etc/passwd", "file:///etc/passwd", "data:;base64,a", "data:;base64,a$b=c"]
)
def test_a_path_or_damaged_data_is_refused(given):
    with Client(app) as client:
        reply = client.call("describe", {"scan": given})
    assert reply.is_error
    assert "cannot open paths" in reply.text or "damaged" in reply.text


@pytest.mark.parametrize("seed", range(20))
def test_a_name_is_never_a_path(seed, tmp_path):
    parts = ["..", "/", "\\", ".", " ", "C:", "con", "\0", "\n", "é" * 90, "-", "a", "\u202e", "\ud800"]
    name = safe_name("".join(random.Random(seed).choices(parts, k=seed)))
    (tmp_path / name).touch()
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert name.isprintable()
    assert not name.startswith((".", "-"))


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_a_file_that_is_left_out_is_asked_for_even_if_the_client_has_forms(tmp_path, era):
    (table := tmp_path / "table.csv").write_bytes(b"a,b\n1,2\n")
    (large := tmp_path / "large").write_bytes(bytes(1001))
    with Client(app, era=era, caller=Caller("ann"), max_file_bytes=1000) as client:
        listing = next(tool for tool in client.list_tools() if tool["name"] == "first_line")
        assert not listing["inputSchema"].get("required")
        task = client.start("first_line")
        with pytest.raises(AssertionError, match=r"413.*1,000 bytes"):
            client.answer(task, large)
        with pytest.raises(AssertionError, match="404"):
            client.as_caller(Caller("bob")).answer(task, table)
        client.answer(task, table)
        assert task.result().text == "a,b\n"
        client.answer(task := client.start("first_line"), Declined)
        assert task.result().text == "The user declined."


@pytest.mark.anyio
async def test_a_browser_uploads_and_downloads(serve, connect):
    wire = connect(serve(app))
    asked = (await asyncio.to_thread(wire.call, "describe"))["_meta"]["ferrule/question"]
    link = wire.call("export", megabytes=2, name="..%2Fr%C3%A9%22port%0A.html")["content"][1]
    async with launched() as browser:
        page = await browser.new_page()
        await page.goto(asked["url"])
        await page.get_by_label("File").set_input_files(
            {"name": "é.txt", "mimeType": "text/plain", "buffer": b"x"}
        )
        await page.get_by_role("button", name="Send").click()
        await page.get_by_role("heading", name="Your answer is in").wait_for()
        async with page.expect_download() as downloading:
            await page.evaluate("url => { location = url }", link["uri"])
        assert (await downloading.value).suggested_filename == link["name"] == "ré_port_.html"
    assert text(wire.call("wait_for_task", task_id=asked["task_id"])).startswith(
        f"é.txt text/plain 1 {sha(b'x')}"
    )


def test_a_small_file_stays_in_the_result_and_a_link_expires(serve, connect):
    wire = connect(serve(app, file_retention_seconds=0.5, max_file_bytes=3_000_000))
    assert wire.call("export", megabytes=1)["content"][0]["type"] == "resource"
    assert "MCP_MAX_FILE_BYTES" in text(wire.call("export", megabytes=4))
    url = wire.call("export", megabytes=2)["content"][1]["uri"]
    eventually(lambda: wire.http.head(url).status_code == 404)


def test_100_mb_pass_either_way_across_replicas_in_little_memory(spawn, connect, tmp_path):
    first, second = (spawn(__file__, MCP_RUN_TASKS=run) for run in ("false", "true"))
    wire, copy = connect(first.url), tmp_path / "copy"

    def round_trip(megabytes):
        url = wire.call("export", megabytes=megabytes)["content"][1]["uri"]
        with web.stream("GET", url.replace(first.url, second.url)) as download, copy.open("wb") as file:
            file.writelines(download.iter_bytes())
        assert download.headers["content-type"] == "application/octet-stream"
        asked = wire.call("describe")["_meta"]["ferrule/question"]
        with copy.open("rb") as file:
            assert web.post(asked["url"], files={"file": file}).status_code == 200
        expected = hashlib.sha256()
        for n in range(megabytes):
            expected.update(random.Random(n).randbytes(1_000_000))
        assert expected.hexdigest() in text(wire.call("wait_for_task", task_id=asked["task_id"]))

    async def peaks(work):
        servers = [psutil.Process(each.popen.pid) for each in (first, second)]
        before = most = [server.memory_info().rss for server in servers]
        while not work.done():
            most = [max(peak, server.memory_info().rss) for peak, server in zip(most, servers, strict=True)]
            await asyncio.sleep(0.01)
        await work
        return [peak - start for peak, start in zip(most, before, strict=True)]

    async def measure():
        return await peaks(asyncio.create_task(asyncio.to_thread(round_trip, 100)))

    with httpx2.Client(trust_env=False, timeout=120) as web:
        round_trip(2)
        grown = asyncio.run(measure())
    assert max(grown) < 20_000_000
