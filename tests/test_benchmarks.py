"""The benchmarks and the soak still run, and can still fail. Nothing here judges a time."""

import re
import sys
from xml.etree import ElementTree

import pytest

if sys.platform != "linux":
    pytest.skip("the benchmarks need Linux", allow_module_level=True)

from benchmarks import machine, profiling, report, servers, work
from benchmarks.load import Repeat
from benchmarks.plan import FERRULE, Figure, Plan, Table
from benchmarks.soak.clients import PER_SECOND
from benchmarks.soak.run import Outcome, soak
from benchmarks.soak.verdict import problems
from benchmarks.suites import SUITES
from benchmarks.wire import WrongAnswer, call
from tests.support import postgres
from tests.support.needs import ROOT, program

SMALL = Plan(
    seconds=1, runs=1, warm_up=False, peers=(), tools=60, stored=2000, streams=20, workers=(1,), signals=2
)
LEVELS = {"memory, MB": 100, "descriptors": 50, "store, rows": 1000, "store, MB": 5}


@pytest.mark.parametrize("name", SUITES)
def test_each_suite_measures_ferrule(name):
    program("wrk")
    if name in ("tasks", "stored", "idle", "fleet", "parked"):
        postgres.require()
    table = SUITES[name](SMALL)
    assert table.rows
    for values in table.rows.values():
        assert len(values) == len(table.columns)
        assert max(values) > 0


def test_a_wrong_answer_ends_the_run_whether_it_comes_before_or_during_the_load():
    program("wrk")
    add = work.cases()["add"]
    other_sum = add._replace(request=call("add", {"a": 1, "b": 1}))
    with servers.ferrule() as server:
        with pytest.raises(WrongAnswer, match="Unexpected answer"):
            Repeat(server, other_sum)
        load = Repeat(server, add)
        load.case = other_sum
        with pytest.raises(WrongAnswer, match="failed, and 0 did not"):
            load(1)


def test_a_profile_shows_ferrules_own_code(tmp_path, capsys):
    program("wrk")
    profiling.profile("add", 1, tmp_path / "add.prof")
    assert "/src/ferrule/protocol/" in capsys.readouterr().out


def test_results_replace_only_the_rows_of_their_suite(tmp_path):
    original = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    page = tmp_path / "page.md"
    page.write_text(original, encoding="utf-8")
    figures = [
        Figure("quick", 2400.4, 2000, at_least=1.15),
        Figure("small", 41, at_most=40),
        Figure("bare", 0),
    ]
    table = Table("Calls", "A second", ["add"], {FERRULE: (2400.4,), "A & B": (2000,)}, figures)
    report.rewrite(page, {"calls": table}, "today", SUITES)
    old, new = original.splitlines(), page.read_text(encoding="utf-8").splitlines()
    assert [line for line in new if line not in old] == [
        "| `calls` | quick | 2,400 | 2,000 | 1.20 | ≥ 1.15 | today |",
        "| `calls` | small | 41 |  |  | ≤ 40, **missed** | today |",
        "| `calls` | bare | 0.00 |  |  |  | today |",
    ]
    assert [line for line in new if line in old] == [
        line for line in old if not re.match(r"\| `calls` \|.*\| 20\d\d-", line)
    ]
    assert {"A & B", "2,400"} <= set(ElementTree.fromstring(report.svg(table)).itertext())


def test_every_kind_of_client_gets_its_answer_in_a_short_soak():
    outcome, _ = soak(8, periods=1, limit=100, pace=0.3, cores=machine.CORES)
    assert not outcome.failures
    assert outcome.finished.keys() >= {behave.__name__ for behave in PER_SECOND}
    assert outcome.finished["overload"] == 200
    assert outcome.refusal_seconds
    assert outcome.levels[0].keys() >= LEVELS.keys()


@pytest.mark.parametrize("name", LEVELS)
def test_a_soak_fails_if_a_level_keeps_rising(name):
    outcome = Outcome(levels=[LEVELS] * 4, refusal_seconds=[0.01])
    assert problems(outcome) == []
    outcome.levels[-1] = {**LEVELS, name: LEVELS[name] * 1.5}
    [problem] = problems(outcome)
    assert name in problem


@pytest.mark.parametrize(("refusals", "complaint"), [([], "No call was refused"), ([0.01, 3], "took 3.00 s")])
def test_a_soak_fails_if_overload_is_queued(refusals, complaint):
    [problem] = problems(Outcome(levels=[LEVELS] * 4, refusal_seconds=refusals))
    assert complaint in problem
