import os
import time

from ferrule import App

IMPORTED_AT = time.process_time()
app = App.from_openapi(os.environ["BENCH_DOCUMENT"], os.environ["BENCH_API"])

if __name__ == "__main__":
    print(IMPORTED_AT, flush=True)
    app.run()
