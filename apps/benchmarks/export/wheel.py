"""A wheel's name and files. Making one takes no compiler: its kernel is built where it is first called."""

import base64
import hashlib
import io
import json
import re
import zipfile
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from string import Template

import msgspec
from msgspec import Struct

from apps.benchmarks.judge.client import Judge, ScriptError
from apps.benchmarks.judge.verdict import Job, Verdict

TAG = "py3-none-any"
MAIN = "import sys\n\nfrom .runtime.shipped import selftest\n\nselftest.main(sys.modules[__package__])\n"
MAX_INTERFACE = 1 << 20


class Refused(ValueError):
    """The kernel cannot be exported. The message is for the person who asked."""


class Finding(Struct, frozen=True):
    interface: str = ""
    refusal: str = ""


class Wheel(Struct, frozen=True):
    task: str
    revision: int
    job: Job
    verdict: Verdict
    measured_at: str

    @property
    def digest(self) -> str:
        job = self.job
        parts = [job.task, job.kernel, job.precision, job.mode, job.gradients, job.device.partition(":")[0]]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @property
    def module(self) -> str:
        return "_".join(["kh", *re.findall(r"[a-z0-9]+", self.task.lower()[:40]), self.digest[:8]])

    @property
    def filename(self) -> str:
        return f"{self.module}-{version('kernelhub')}-{TAG}.whl"

    def inspect(self, judge: Judge) -> str:
        """Try the package in a sandbox on the job's device, and return its interface. Raises Refused."""
        function, timeout = "apps.benchmarks.export.inspection:inspect", 3 * self.job.build_timeout
        try:
            found = judge.execute(function, msgspec.to_builtins(self), Finding, device=self.job.device, timeout=timeout)
        except ScriptError as error:
            raise Refused(f"The kernel does not run as a package. {error}") from error
        if found.refusal or not 0 < len(found.interface) <= MAX_INTERFACE:
            raise Refused(found.refusal or "The kernel's interface is too large to describe.")
        return found.interface

    def files(self, interface: str) -> dict[str, str]:
        """By their paths in the package."""
        here, runtime = Path(__file__).parent, Path(str(resources.files("kernelhub")), "runtime")
        copied = {f"runtime/{path.relative_to(runtime)}": path for path in sorted(runtime.rglob("*.py"))}
        copied |= {"compare.py": here.parent / "judge" / "compare.py", "__init__.py": here / "init.txt"}
        return {name: path.read_text(encoding="utf-8") for name, path in copied.items()} | {
            "__main__.py": MAIN,
            "reference.py": self.job.task,
            "kernel.py": self.job.kernel or "",
            "manifest.json": self._manifest(),
            "interface.txt": interface,
        }

    def pack(self, interface: str) -> bytes:
        """The same bytes every time."""
        info = f"{self.module}-{version('kernelhub')}.dist-info"
        files = {f"{self.module}/{name}": text for name, text in self.files(interface).items()}
        files[f"{info}/METADATA"] = self._metadata()
        files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: kernelhub\nRoot-Is-Purelib: true\nTag: {TAG}\n"
        contents = {name: text.encode() for name, text in files.items()}
        record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in contents.items()]
        contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, data in contents.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o100644 << 16
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
        return packed.getvalue()

    def _manifest(self) -> str:
        job, verdict = self.job, self.verdict
        timings = [result.timing for result in verdict.workloads or [verdict]]  # type: ignore[list-item]
        manifest = {
            "namespace": f"kh_{_sha256(self.module + self.digest)[:16]}",
            "task": {"name": self.task, "revision": self.revision, "sha256": _sha256(job.task)},
            "kernel": {"language": verdict.language, "sha256": _sha256(job.kernel or "")},
            "precision": job.precision,
            "mode": job.mode,
            "gradients": job.gradients,
            "measured_at": self.measured_at,
            "judged_ms": [timing.kernel_ms for timing in timings if timing],
            "verdict": verdict,
        }
        return json.dumps(msgspec.to_builtins(manifest), indent=1) + "\n"

    def _metadata(self) -> str:
        text = Template(Path(__file__).with_name("metadata.txt").read_text(encoding="utf-8"))
        return text.substitute(module=self.module, version=version("kernelhub"))


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
