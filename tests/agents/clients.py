"""Runs in the agent libraries' own environment. Each calls a tool that asks, on its default settings.

python clients.py URL
"""

import asyncio
import contextlib
import json
import re
import sys
import urllib.request

from agents.mcp import MCPServerStreamableHttp
from langchain_mcp_adapters.client import MultiServerMCPClient
from pydantic_ai.mcp import MCPToolset


@contextlib.asynccontextmanager
async def langchain(url):
    client = MultiServerMCPClient({"desk": {"url": url, "transport": "streamable_http"}})
    tools = {tool.name: tool for tool in await client.get_tools()}
    yield lambda name, arguments: tools[name].ainvoke(arguments)


@contextlib.asynccontextmanager
async def pydantic_ai(url):
    async with MCPToolset(url) as toolset:
        yield toolset.direct_call_tool


@contextlib.asynccontextmanager
async def openai_agents(url):
    async with MCPServerStreamableHttp({"url": url}) as server:

        async def call(name, arguments):
            return (await server.call_tool(name, arguments)).content

        yield call


async def main(url):
    browser, results = urllib.request.build_opener(urllib.request.ProxyHandler({})), {}
    for library in (langchain, pydantic_ai, openai_agents):
        async with library(url) as call:
            # Only what the library would hand to its model is read.
            told = str(await call("refund", {"order": library.__name__}))
            link, task_id = re.search(r"http://[\w.:]+/mcp/questions/(\w+)/[0-9a-f]+", told).group(0, 1)
            browser.open(link, b"confirm=true").close()
            results[library.__name__] = str(await call("wait_for_task", {"task_id": task_id}))
    print(json.dumps(results))


asyncio.run(main(sys.argv[1]))
