"""Runs on two hosts while processes, whole hosts and the database are killed, and the LLM stalls and fails.

python -m benchmarks.faults [RUNS] [SEED]
"""

import itertools
import random
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

import psutil

from benchmarks.checks import reported
from benchmarks.homes import own_home
from kernelhub import hub
from tests.hub.process import Command, kill_database, processes_of, until
from tests.optimizer.llm_server import MODEL, LlmServer, failure, reply

STEPS, PROMPT_TOKENS = 2, 100
SECONDS_BETWEEN_KILLS = 10
NAMES = ("hub web", "hub c", "hub llm", "python")
KINDS = (
    *("sandbox", "idle worker", "worker in a verdict", "database", "web server", "worker in a reply", "host"),
    *("arbiter", "pusher or monitor", "fork server", "cluster", "worker between verdicts"),
)
LLM_TIMEOUT = 3
SECONDS_A_RUN = 40  # Past this, what is left counts as stranded.
TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.sort().values

def get_inputs():
    return [torch.randn(256)]

def get_init_inputs():
    return []
"""


class Writer:
    """Gives each request a kernel of its own, so that a stored reply names the request that it answered."""

    def __init__(self, chance: random.Random) -> None:
        self.chance, self.serial = chance, itertools.count()
        self.latest: dict[str, str] = {}
        self.faults: Counter[str] = Counter()

    def __call__(self, prompt: str) -> object:
        self.latest[prompt] = answer = reply(f"# {next(self.serial)}{TASK.replace('class Model', 'class ModelNew')}")
        fault = self.chance.choices(["LLM stall", "LLM error", ""], [1, 1, 10])[0]
        self.faults.update([fault] if fault else [])
        time.sleep(LLM_TIMEOUT + 1 if fault == "LLM stall" else LLM_TIMEOUT / 2)
        return failure(500, "Oops.") if fault == "LLM error" else answer


class Chaos:
    """Kills the kind of process that it has killed least often, of those that are there."""

    def __init__(self, stack: ExitStack, home: Path, server: LlmServer, chance: random.Random) -> None:
        environment = server.environment | {"KERNELHUB_LLM_TIMEOUT": str(LLM_TIMEOUT)}
        self.start = lambda *arguments: stack.enter_context(
            Command(home, *arguments, environment=environment, quiet=True)
        )
        self.home, self.port, self.chance = home, server.server_port, chance
        self.hosts = [self.start("up", "--port", 0)]
        self.hosts[0].expect("running at")
        self.hosts.append(self.start("worker"))
        self.kills: Counter[str] = Counter()

    def strike(self) -> bool:
        for kind in sorted(KINDS, key=self.kills.__getitem__):
            with suppress(psutil.Error):
                if self._kill(kind):
                    self.kills[kind] += 1
                    return True
        return False

    def _kill(self, kind: str) -> bool:
        if kind == "database":
            kill_database(self.home)
        elif kind == "host":
            process = self.hosts[index := self.chance.randrange(len(self.hosts))].process
            process.kill()
            self.hosts[index] = self.start(*process.args[1:])
        elif found := self._victims()[kind]:
            self.chance.choice(found).kill()
        else:
            return False
        return True

    def _victims(self) -> dict[str, list[psutil.Process]]:
        tops = [child for host in self.hosts for child in psutil.Process(host.process.pid).children()]
        web, devices, writers, judges = ([top for top in tops if top.name().startswith(name)] for name in NAMES)
        # A cluster starts its workers, then its monitor and its pusher.
        callers = [worker for cluster in writers for worker in _children(cluster)[:-2]]
        calling = [worker for worker in callers if any(self._is_call(link) for link in worker.net_connections())]
        arbiters = [arbiter for judge in judges for arbiter in judge.children()]
        judging = {judge.ppid() for judge in judges if judge.children()}
        slots = [(_children(cluster)[0], cluster.ppid() in judging) for cluster in devices if cluster.children()]
        return {
            "worker in a reply": calling,
            "worker in a verdict": [worker for worker, is_busy in slots if is_busy],
            "worker between verdicts": [worker for worker, is_busy in slots if not is_busy],
            "idle worker": [worker for worker in callers if worker not in calling],
            "pusher or monitor": [helper for cluster in devices + writers for helper in _children(cluster)[-2:]],
            "cluster": devices + writers,
            "web server": web,
            "fork server": judges,
            "arbiter": arbiters,
            "sandbox": [child for arbiter in arbiters for child in arbiter.children() if "/scratch/" in child.cwd()],
        }

    def _is_call(self, link: NamedTuple) -> bool:
        return bool(link.raddr) and link.raddr.port == self.port


def _children(process: psutil.Process) -> list[psutil.Process]:
    return sorted(process.children(), key=lambda child: (child.create_time(), child.pid))


def endure(chaos: Chaos, count: int) -> float:
    """The longest time from a worker's last sign of life to another's claim of its ticket."""
    from apps.benchmarks.models import Device, Task
    from apps.optimizer.models import Run, Ticket
    from kernelhub.host import outlasting_the_database

    device, revision = until(Device.objects.last), Task.objects.create(name="Sort").revise(TASK)
    for number in range(count):
        Run.objects.start(revision, device, model=MODEL, recipes=False, max_steps=STEPS, hint=f"Run {number}")
    longest, next_strike, alive = 0.0, time.time() + SECONDS_BETWEEN_KILLS, {}
    deadline = time.time() + 120 + SECONDS_A_RUN * count
    while time.time() < deadline:
        time.sleep(0.5)
        with outlasting_the_database():
            tickets = list(Ticket.objects.values_list("pk", "attempt", "worker__seen_at"))
            if not tickets:
                return longest
            alive |= {(pk, attempt): seen.timestamp() for pk, attempt, seen in tickets if seen}
            longest = max(longest, *(time.time() - alive.get((pk, tries), time.time()) for pk, tries, _ in tickets))
            if time.time() > next_strike and chaos.strike():
                next_strike = time.time() + SECONDS_BETWEEN_KILLS
    return longest


def audit(writer: Writer, count: int) -> dict[str, bool]:
    from apps.benchmarks.models import Evaluation
    from apps.memory.models import Evidence
    from apps.optimizer.models import Run, Step

    answered = list(Step.objects.exclude(reply=""))
    confirmations = Step.objects.exclude(confirmation=None).count() + Run.objects.filter(result__kernel=None).count()
    # These kernels are the reference over again, so a win is noise. Unless its confirmation is too, it is forgotten,
    # and so is a step that was compared with it.
    fallen = [step for step in answered if step.confirmation not in (None, step.run.result)]
    unfounded = [step for step in answered if (step in fallen and step.gain > 0) or step.parent in fallen]
    judged = Counter(step.evaluation_id for step in answered if step not in unfounded)
    stored = Counter(Evidence.objects.values_list("child", flat=True))
    print(f"{len(fallen)} wins fell. Evidence missing: {list(judged - stored)}; surplus: {list(stored - judged)}")
    return {
        "every run finished": Run.objects.filter(status="finished").count() == count,
        f"{len(answered)} steps were answered": len(answered) >= 0.8 * count * STEPS,
        "the LLM both stalled and failed": len(writer.faults) == 2,
        "every kernel passed": all(step.verdict == "correct" for step in answered),
        "every step is stored once": Step.objects.count() == count * STEPS,
        "every verdict is stored once": Evaluation.objects.count() == count + len(answered) + confirmations,
        "all evidence is stored once": stored == judged,
        "no stored reply was asked for again": all(writer.latest[step.prompt] == step.reply for step in answered),
        "every reply is charged once": {step.prompt_tokens for step in answered} == {PROMPT_TOKENS},
    }


def main(count: int = 50, seed: int = 0) -> None:
    writer, began = Writer(random.Random(seed)), time.monotonic()
    with own_home() as home, LlmServer(*[writer] * 100 * count) as server:
        with hub.opened(), ExitStack() as stack:
            chaos = Chaos(stack, home, server, random.Random(seed))
            takeover = endure(chaos, count)
            checks = audit(writer, count)
            address = chaos.hosts[0].expect(r"running at (http\S+)/")[1]
            checks["the web server answers"] = urlopen(f"{address}/healthz").status == 200
            checks["every kind of process was killed"] = all(chaos.kills[kind] for kind in KINDS)
        time.sleep(2)
        checks["no process is left"] = not processes_of(home)
    checks[f"work was taken over within 60 s (at worst {takeover:.0f} s)"] = takeover < 60
    print(f"{count} runs in {time.monotonic() - began:.0f} s, through {dict(chaos.kills + writer.faults)}")
    sys.exit(not reported(checks))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
