from pathlib import Path

import pytest

from tests.hub.process import run
from tests.optimizer.llm_server import KEY, LlmServer, failure


def test_the_doctor_names_what_fails_with_its_remedy_and_goes_on(tmp_path):
    with LlmServer(failure(401, f"Incorrect API key: {KEY}")) as server:
        done = run(tmp_path, "doctor", environment=server.environment | {"CXX": "false", "CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    for line in (
        "FAIL cpu: no kernel can be built",
        "Install a C++ compiler",
        "ok   database",
        "the next start applies",
        "FAIL LLM",
        "Incorrect API key",
    ):
        assert line in done.stdout
    assert KEY not in done.stdout


@pytest.mark.parametrize("command", [["up", "--port", 0], ["optimize", Path("examples/rms_norm.py").resolve()]])
def test_a_host_without_a_compiler_serves_nothing(tmp_path, command):
    done = run(tmp_path, *command, environment={"CXX": "/nowhere/c++", "CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    assert "cpu cannot be served. /nowhere/c++ cannot be run" in done.stderr
