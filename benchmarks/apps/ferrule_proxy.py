import json
import os

from ferrule import App

app = App.from_server(json.loads(os.environ["BENCH_UPSTREAM"]), name="bench")
