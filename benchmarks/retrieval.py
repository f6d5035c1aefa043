"""How well and how fast tool search finds the right tool, on MetaTool (HowieHwong/MetaTool, MIT).

python -m benchmarks.retrieval plugin_des.json all_clean_data.csv [--model Xenova/all-MiniLM-L6-v2]
"""

import argparse
import asyncio
import collections
import csv
import json
import random
import statistics
import time
from pathlib import Path

from ferrule import App
from ferrule.testing import AsyncClient


def app_of(descriptions):
    def tool(query: str) -> str:
        return query

    app = App("retrieval")
    for name, description in descriptions.items():
        app.tool(tool, name=name, description=description)
    return app


async def search(descriptions, queries, model):
    """The names found for each query, and the seconds that each call took."""
    found, seconds = [], []
    async with AsyncClient(app_of(descriptions), tool_search=True, search_model=model) as client:
        # Until the model has embedded every tool, a search waits for it and then goes by words.
        while model and not (await client.call("search_tools", {"query": "zzzz"})).value["tools"]:
            pass
        for query in queries:
            started = time.perf_counter()
            reply = await client.call("search_tools", {"query": query})
            seconds.append(time.perf_counter() - started)
            found.append([tool["name"] for tool in reply.value["tools"]])
    return found, seconds


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path)
    parser.add_argument("queries", type=Path)
    parser.add_argument("--model")
    options = parser.parse_args()

    def legal(name):
        return name.replace("&", "_")

    tools = {legal(name): text for name, text in json.loads(options.tools.read_bytes()).items()}
    with options.queries.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    queries = [row["Query"] for row in rows]
    found, _ = await search(tools, queries, options.model)
    hits = collections.defaultdict(list)
    for row, names in zip(rows, found, strict=True):
        hits[row["Tool"]].append(legal(row["Tool"]) in names)
    print(f"Recall at 5: {sum(map(sum, hits.values())) / len(rows):.3f} of {len(rows)} queries")
    print(f"The mean over {len(hits)} tools: {statistics.mean(map(statistics.mean, hits.values())):.3f}")

    pairs = list(tools.items())
    many = {f"{pairs[n % len(pairs)][0]}_{n}": f"{pairs[n % len(pairs)][1]} ({n})" for n in range(5000)}
    seconds = (await search(many, queries[:500], options.model))[1][1:]
    median, p95 = (1000 * statistics.quantiles(seconds, n=20)[index] for index in (9, 18))
    print(f"A call of search_tools over 5,000 tools: median {median:.1f} ms, 95th percentile {p95:.1f} ms")


if __name__ == "__main__":
    asyncio.run(main())
