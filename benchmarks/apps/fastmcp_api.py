import json
import os
import time
from pathlib import Path

import httpx2
import yaml
from fastmcp import FastMCP

IMPORTED_AT = time.process_time()


def read(file):
    """FastMCP takes a dict. This is the fastest way to one that its dependencies offer."""
    return (
        json.loads(file.read_bytes())
        if file.suffix == ".json"
        else yaml.load(file.read_bytes(), yaml.CSafeLoader)
    )


client = httpx2.AsyncClient(base_url=os.environ["BENCH_API"])
server = FastMCP.from_openapi(read(Path(os.environ["BENCH_DOCUMENT"])), client=client)


def fastest():
    return server.http_app(json_response=True, stateless_http=True)


if __name__ == "__main__":
    print(IMPORTED_AT, flush=True)
    server.run(show_banner=False)
