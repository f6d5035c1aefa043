"""Requests that are answered at once."""

import contextlib

from benchmarks import servers, work
from benchmarks.load import Converse, Repeat
from benchmarks.machine import CORES
from benchmarks.plan import FASTMCP, FERRULE, LITESTAR, SDK, SDK_JSON, Figure, Table, compared
from benchmarks.wire import LEGACY
from tests.support.issuer import AUDIENCE, Issuer, bearer
from tests.support.servers import in_thread

FEATURES = {"BENCH_FEATURES": "1"}
PER_CPU = "Requests per CPU-second"
_NAMES = {
    "add": "Calls of `add`",
    "search": "Calls of `search`",
    "context": "Calls with a `Context` and a dependency",
    "step": "Calls with one step",
    "list": "Lists of 50 tools",
}
_PEERS = {
    SDK: ("sdk", "sdk_app:default"),
    SDK_JSON: ("sdk", None),
    FASTMCP: ("fastmcp", None),
    LITESTAR: ("litestar", None),
}


@contextlib.contextmanager
def _beside(plan, names, env=None):
    with contextlib.ExitStack() as stack:
        running = {FERRULE: stack.enter_context(servers.ferrule(env))}
        for name in names:
            peer, factory = _PEERS[name]
            if peer in plan.peers:
                running[name] = stack.enter_context(servers.peer(peer, env, factory=factory))
        yield running


def _compare(plan, names, cases):
    with _beside(plan, names) as running:
        rates = plan.in_short_turns(
            {
                (name, key): Repeat(server, case)
                for key, case in cases.items()
                for name, server in running.items()
            }
        )
    return {name: tuple(rates[name, key][0] for key in cases) for name in running}


def _against_the_sdk(rows, cases, targets):
    return [
        figure
        for n, (key, target) in enumerate(zip(cases, targets, strict=True))
        for figure in compared(
            f"{_NAMES[key]} per CPU-second, against the SDK", rows, FERRULE, SDK_JSON, n, at_least=target
        )
    ]


def modern(plan):
    cases = work.cases()
    rows = _compare(plan, _PEERS, cases)
    figures = _against_the_sdk(rows, cases, (1.6, 1.6, 1.5, 1.3, 30))
    return Table("Calls and lists", PER_CPU, list(cases), rows, figures)


def legacy(plan):
    cases = work.cases(LEGACY)
    rows = _compare(plan, [SDK_JSON], cases)
    figures = _against_the_sdk(rows, cases, (1.5, 1.5, 1.3, 1.2, 30))
    return Table("2025 clients", PER_CPU, list(cases), rows, figures)


@contextlib.contextmanager
def protected(**options):
    """A server that takes RS256 tokens from an issuer on loopback, and the `add` case with such a token."""
    issuer, add = Issuer(), work.cases()["add"]
    with in_thread(lambda port: issuer) as origin:
        issuer.url = issuer.origin = origin
        env = {"AUTH_SERVER_URL": origin, "TOKEN_AUDIENCE": AUDIENCE, **options.pop("env", {})}
        with servers.ferrule(env, **options) as server:
            yield server, add._replace(request=add.request.plus(bearer(issuer.token())))


def scale(plan):
    add, token, many = work.cases()["add"], "With a repeated RS256 token", f"With {plan.tools:,} tools"
    with (
        servers.ferrule() as plain,
        protected() as guarded,
        servers.ferrule({"BENCH_TOOLS": str(plan.tools)}) as large,
    ):
        measures = {
            "No auth, 50 tools": Repeat(plain, add),
            token: Repeat(*guarded),
            many: Repeat(large, add),
        }
        # The differences are small beside the noise, so these get more rounds.
        rates = plan.in_short_turns(measures, times=3)
    base = rates["No auth, 50 tools"][0]
    figures = [
        Figure(
            f"CPU µs of a call w{name[1:]}, against a plain one",
            1e6 / rates[name][0],
            1e6 / base,
            at_most=1.1,
        )
        for name in (token, many)
    ]
    rows = {name: rate[:1] for name, rate in rates.items()}
    return Table("Tokens and large catalogues", PER_CPU, ["add"], rows, figures)


def confirmation(plan):
    with _beside(plan, [SDK_JSON, FASTMCP], FEATURES) as running:
        rows = plan.interleave({name: Converse(server, work.confirm) for name, server in running.items()})
    unit = "Round trips of two requests. Ferrule alone commits each answer to disk, so that it is used once"
    figures = compared("Confirmations per CPU-second, against the SDK", rows, FERRULE, SDK_JSON)
    return Table("A confirmation", unit, ["per CPU-second", "per second"], rows, figures)


def workers(plan):
    add = work.cases()["add"]
    with servers.ferrule() as one, servers.ferrule(workers=2, cores=CORES[:2]) as two:
        rows = plan.interleave({"One worker": Repeat(one, add, 64), "Two workers": Repeat(two, add, 64)})
    unit = "Calls of `add`. The second worker has the second core, which wrk may use too"
    figures = compared("Calls a second with two workers, against one", rows, "Two workers", "One worker", 1)
    return Table("Two workers", unit, ["per CPU-second", "per second"], rows, figures)
