import errno
import os
import subprocess

import pyseccomp as seccomp
import pytest

from tests.hub.process import KERNELHUB


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("landlock_create_ruleset", "Landlock version 3"),
        ("process_vm_readv", "Docker before version 23"),
        ("process_vm_writev", "Docker before version 23"),
    ],
)
def test_a_host_that_forbids_a_needed_call_is_told_so_and_blames_no_kernel(tmp_path, call, cause):
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    rules.add_rule(seccomp.ERRNO(errno.EPERM), call)
    command = [KERNELHUB, "judge", "examples/rms_norm.py", "examples/rms_norm.py"]
    environment = os.environ | {"KERNELHUB_HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, preexec_fn=rules.load, capture_output=True, text=True, check=False)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert done.stderr.startswith("Error: No sandbox can be set up")
    assert cause in done.stderr
