"""Confines the calling process for good: Landlock for files, seccomp for the rest, and no capabilities."""

import ctypes
import errno
import fcntl
import glob
import os
import resource
import shutil
import signal
import socket
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

import pyseccomp as seccomp

import apps
import kernelhub
from apps.benchmarks.judge.faults import Unavailable

libc = ctypes.CDLL(None, use_errno=True)

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 36, 38
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
OLDEST_LANDLOCK = 3  # The first that can refuse to truncate a file.

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, TRUNCATE = 1, 1 << 1, 1 << 2, 1 << 3, 1 << 14
EVERYTHING = (1 << 15) - 1
READ = EXECUTE | READ_FILE | READ_DIR
USE = READ_FILE | READ_DIR | WRITE_FILE | TRUNCATE
FOR_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE

TOOLCHAIN = (
    *("/bin", "/sbin", "/lib*", "/usr/bin", "/usr/sbin", "/usr/lib*", "/usr/include", "/usr/share"),
    *("/usr/local/bin", "/usr/local/lib*", "/usr/local/include", "/usr/local/cuda*", "/usr/local/nvidia"),
    *("/etc/ld.so.*", "/etc/localtime", "/dev/urandom", "/dev/random"),
    *("/sys/devices", "/sys/bus", "/sys/module", "/sys/fs/cgroup", "/sys/kernel/mm"),
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/filesystems", "/proc/devices"),
    *("/proc/modules", "/proc/driver", "/proc/sys/vm"),
)
GPU_FILES = ("/dev/nvidia*", "/proc/self/task")

REFUSED = """
    connect ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp move_pages migrate_pages
    tkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal timer_create mq_open mq_unlink
    shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
    unshare setns mount umount2 pivot_root chroot bpf perf_event_open userfaultfd io_uring_setup
    keyctl add_key request_key syslog inotify_add_watch fanotify_init open_by_handle_at
    setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr setpriority ioprio_set
""".split()  # noqa: SIM905
# Build tools make these calls and stop if they fail, so they succeed and do nothing. With setsid and setpgid
# among them, every process stays in the group that the arbiter pauses and kills.
IGNORED = """
    setsid setpgid chmod fchmod fchmodat chown fchown lchown fchownat utime utimes utimensat futimesat
""".split()  # noqa: SIM905
# Calls that name a process, and may name only the caller.
ON_SELF_ONLY = ("prlimit64", "sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr")
# By number, since libseccomp may predate them: clone3, fchmodat2, setxattrat, removexattrat, file_setattr.
UNKNOWN = (435, 452, 463, 466, 469)
F_SETOWN_EX = 15
REFUSED_IOCTLS = (0x8901, 0x8902, 0x40086602, 0x401C5820)  # Two that aim SIGIO, two that set a file's flags.
CLONE_NEWUSER = 0x10000000
# What an operator or a failing host sends. A sandbox that aims one at itself dies of SIGSYS, and so is told apart.
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM)


def check(private: Path) -> None:
    """Raise Unavailable unless a sandbox can be set up here that keeps `private` out of reach."""
    if (version := libc.syscall(CREATE_RULESET, None, 0, 1)) < OLDEST_LANDLOCK:
        found = f"version {version}" if version > 0 else "none"
        raise Unavailable(
            f"No sandbox can be set up: it needs Landlock version {OLDEST_LANDLOCK} (Linux 6.2 or newer, with "
            f"landlock among the security modules), and this kernel offers {found}."
        )
    for path in readable():
        if private.resolve().is_relative_to(path.resolve()):
            raise Unavailable(f"No sandbox can be set up: kernels may read {path}, and KERNELHUB_HOME lies inside it.")


def readable() -> list[Path]:
    """Python, its packages and the compilers. Of a source checkout, only the packages."""
    paths = [sys.prefix, sys.base_prefix, *apps.__path__, *kernelhub.__path__]
    paths += [entry for entry in sys.path if not Path(entry, "pyproject.toml").exists()]
    for name in ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH"):
        paths += os.environ.get(name, "").split(":")
    if nvcc := shutil.which("nvcc"):
        toolkit = Path(nvcc).resolve().parents[1]
        paths += [str(toolkit)] if (toolkit / "nvvm").is_dir() else []
    return [Path(path) for path in paths if os.path.isabs(path) and os.path.exists(path)] + _matching(TOOLCHAIN)


def confine(writable: list[Path], *, gpu: bool, file_size: int) -> None:
    """Call this while the process has a single thread: Landlock binds only the caller and what it starts."""
    Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
    _must(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    used = _matching(("/dev/null", "/dev/zero", *(GPU_FILES if gpu else ())))
    _restrict_files([(READ, readable()), (USE, used), (EVERYTHING, writable)])
    _must(libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))
    _restrict_calls()


def _matching(patterns: Iterable[str]) -> list[Path]:
    return [Path(path) for pattern in patterns for path in glob.glob(pattern) if os.path.exists(path)]


def _must(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _restrict_files(rules: list[tuple[int, list[Path]]]) -> None:
    ruleset = _must(libc.syscall(CREATE_RULESET, struct.pack("Q", EVERYTHING), ctypes.c_size_t(8), 0))
    for access, paths in rules:
        for path in paths:
            handle = os.open(path, os.O_PATH | os.O_CLOEXEC)
            rule = struct.pack("=Qi", access if path.is_dir() else access & FOR_FILES, handle)
            _must(libc.syscall(ADD_RULE, ruleset, 1, rule, 0))
            if not path.is_relative_to("/proc"):  # A rule holds only while /proc keeps the same inode.
                os.close(handle)
    _must(libc.syscall(RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _restrict_calls() -> None:
    rules, refuse = seccomp.SyscallFilter(seccomp.ALLOW), seccomp.ERRNO(errno.EPERM)

    def equal(position: int, value: int, mask: int = 0xFFFFFFFF) -> seccomp.Arg:
        return seccomp.Arg(position, seccomp.MASKED_EQ, mask, value)

    for name in REFUSED:
        rules.add_rule(refuse, name)
    for name in IGNORED:
        rules.add_rule(seccomp.ERRNO(0), name)
    for number in UNKNOWN:
        rules.add_rule(seccomp.ERRNO(errno.ENOSYS), number)
    for name in ON_SELF_ONLY:
        rules.add_rule(refuse, name, seccomp.Arg(0, seccomp.NE, 0))
    for name, position in (("kill", 1), ("tgkill", 2)):
        rules.add_rule(refuse, name, seccomp.Arg(0, seccomp.NE, os.getpid()))
        for number in OUTSIDE_SIGNALS:
            rules.add_rule(seccomp.KILL_PROCESS, name, seccomp.Arg(0, seccomp.EQ, os.getpid()), equal(position, number))
    for name in ("socket", "socketpair"):
        # CUDA does not start without a local socket. A datagram one could send without connecting.
        rules.add_rule(refuse, name, seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            rules.add_rule(refuse, name, equal(1, kind, 0xF))
    for command in (fcntl.F_SETOWN, F_SETOWN_EX, fcntl.F_SETSIG, fcntl.F_SETLEASE):
        rules.add_rule(refuse, "fcntl", equal(1, command))
    for command in REFUSED_IOCTLS:
        rules.add_rule(refuse, "ioctl", equal(1, command))
    rules.add_rule(refuse, "clone", equal(0, CLONE_NEWUSER, CLONE_NEWUSER))
    rules.add_rule(seccomp.ERRNO(errno.EOPNOTSUPP), "fallocate")  # It fills a disk faster than the arbiter looks.
    rules.load()
