"""The ways to break the fleet. Each one strikes while steps are running, and ends with the fleet whole."""

import signal
import time

from chaos.fleet import LEASE_SECONDS, REPLICAS
from chaos.ledger import Entry


class Faults:
    def __init__(self, fleet, postgres, standby, ledger, dice):
        self._fleet = fleet
        self._postgres = postgres
        self._standby = standby
        self._ledger = ledger
        self._dice = dice
        self.problems = []
        self.missed = 0

    def plan(self, kills, freezes):
        """A shuffled list of (description, function)."""
        plan = [[("kill", self.kill)]] * kills + [[("freeze", self.freeze)]] * freezes
        plan.append([("database crash", self.crash)])
        if self._standby:
            plan.append([("failover", self.fail_over)])
        plan.append(
            [(f"rolling restart {n + 1}/{REPLICAS}", lambda n=n: self.restart(n)) for n in range(REPLICAS)]
        )
        self._dice.shuffle(plan)
        return [fault for group in plan for fault in group]

    def kill(self):
        victim = self._busy_replica()
        self._fleet.kill([victim])
        self._fleet.start([victim])

    def freeze(self):
        """Stop a replica for longer than its leases, then let it go on as if nothing had happened."""
        process = self._fleet.replicas[self._busy_replica()].popen
        self._ledger.write(Entry("frozen", process.pid))
        process.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS * self._dice.uniform(2.5, 3.5))
        process.send_signal(signal.SIGCONT)

    def restart(self, number):
        self._busy_replica()
        process = self._fleet.replicas[number].popen
        process.terminate()
        if process.wait(60) not in (0, -signal.SIGTERM):
            self.problems.append(f"shutdown: a replica answered SIGTERM with status {process.returncode}")
        self._fleet.start([number])

    def crash(self):
        self._busy_replica()
        seconds = LEASE_SECONDS * self._dice.uniform(1.5, 2.5)
        if self._postgres:
            self._postgres.crash()
            time.sleep(seconds)
            self._postgres.start()
        else:
            # SQLite's engine is inside the replicas, so it crashes when all of them do.
            for replica in self._fleet.replicas.values():
                replica.popen.kill()
            self._fleet.kill(range(REPLICAS))
            self._fleet.start(range(REPLICAS))

    def fail_over(self):
        """The primary dies for good, and its synchronous standby takes over."""
        self._busy_replica()
        self._postgres.crash()
        time.sleep(LEASE_SECONDS * self._dice.uniform(0.5, 1.5))
        self._standby.promote()
        self._postgres = self._standby

    def _busy_replica(self):
        """Wait until some replicas have just begun a step of a task, and return one of them."""
        preferred = self._dice.sample(range(REPLICAS), REPLICAS)
        time.sleep(self._dice.uniform(0, 0.3))
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            seen = len(self._ledger.read())
            time.sleep(0.04)
            new = self._ledger.read()[seen:]
            busy = {entry.pid for entry in new if entry.kind == "started" and entry.order.startswith("ship")}
            for number in preferred:
                if self._fleet.replicas[number].popen.pid in busy:
                    return number
        self.missed += 1
        return preferred[0]
