from tests.hub.process import run
from tests.optimizer.llm_server import KEY, LlmServer, failure


def test_the_doctor_names_what_fails_with_its_remedy_and_goes_on(tmp_path):
    with LlmServer(failure(401, f"Incorrect API key: {KEY}")) as server:
        done = run(tmp_path, "doctor", environment=server.environment | {"CXX": "false", "CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    for line in (
        "FAIL cpu: the quick build",
        "Install a C++ compiler",
        "ok   database",
        "the next start applies",
        "FAIL LLM",
        "Incorrect API key",
    ):
        assert line in done.stdout
    assert KEY not in done.stdout
