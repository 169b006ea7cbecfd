"""What an untimed call before a timed one is given. Only a GPU's timing makes such calls; test_gpu.py has the rest."""

import subprocess
import sys

import pytest

from tests.judge.files import task

SCRIPT = """
import sys, msgspec
from apps.benchmarks.judge.guest import Guest

guest, role = Guest("cpu"), sys.argv[2]
guest.load({"task": sys.argv[1]}, role, rehearse=False)
guest.build(1, 1.0)
drawn = msgspec.to_builtins(guest.draw(1, False, {}), builtin_types=[bytes])
guest.call()
guest.draw(2, False, {}, hold=True) if role == "reference" else guest.prepare(drawn, True, 0, None, hold=True)
guest.decoy(is_last=True)
guest.call()
print(*[x is guest.model.given[0] for x in guest.model.given])
"""


@pytest.mark.parametrize("role", ["reference", "kernel"])
@pytest.mark.parametrize(("inputs", "taken"), [("[torch.randn(32, 40)]", "x"), ("[[torch.randn(32, 40)]]", "x.pop()")])
def test_a_decoy_repeats_the_last_call_on_either_side(tmp_path, role, inputs, taken):
    """Else what a model pays once for each new shape would be timed on one side alone."""
    source = task(f"self.given.append({taken})\nreturn self.given[-1] * 2", inputs, init="self.given = []")
    command = [sys.executable, "-c", SCRIPT, source, role]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "True True False\n", done.stderr
