"""Break a fleet of three replicas while it works, and check Ferrule's promises from the outside."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from chaos.fleet import find_nginx
from chaos.run import FULL, LONG, SHORT, run
from tests.support.postgres import NoPostgres, binaries

STORES = ["sqlite", "postgres"]
SHOWN = 10


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--store", choices=STORES, help="run on this store only (default: both)")
    parser.add_argument("--seed", type=int, default=1, help="fixes the orders and the faults (default: 1)")
    parser.add_argument("--short", action="store_true", help=f"{SHORT.orders} orders, not {FULL.orders}")
    parser.add_argument("--long", action="store_true", help="100,000 tasks and 1,000 faults, in 90 minutes")
    parser.add_argument("--no-lease-check", action="store_true", help="show that the run can fail")
    options = parser.parse_args()
    stores = [options.store] if options.store else STORES
    if not find_nginx():
        parser.error("needs nginx")
    try:
        if "postgres" in stores:
            binaries()
    except NoPostgres as missing:
        parser.error(str(missing))

    # Unwind, so that no replica, balancer or database outlives the run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    size = SHORT if options.short else LONG if options.long else FULL
    failed = False
    for store in stores:
        folder = Path(tempfile.mkdtemp(prefix=f"ferrule-chaos-{store}-"))
        if problems := run(store, size, options.seed, folder, lease_check=not options.no_lease_check):
            failed = True
            print(*problems[:SHOWN], sep="\n")
            print(f"{store}: FAILED with seed {options.seed}. The ledger and the logs are in {folder}")
        else:
            print(f"{store}: passed with seed {options.seed}")
            shutil.rmtree(folder)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
