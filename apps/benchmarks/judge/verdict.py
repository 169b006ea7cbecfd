"""What the judge is asked, and what it answers."""

from enum import StrEnum

from msgspec import Struct

Axes = dict[str, int | float | str | bool]  # Keywords for a task's `get_inputs`.


class Precision(StrEnum):
    EXACT = "exact"
    STANDARD = "standard"
    RELAXED = "relaxed"


class Mode(StrEnum):
    EVAL = "eval"
    TRAIN = "train"


class Outcome(StrEnum):
    CORRECT = "correct"
    REJECTED = "rejected"
    TASK_ERROR = "task_error"


class Language(StrEnum):
    EXTENSION = "extension"
    CUDA = "cuda"
    TRITON = "triton"
    CPP = "cpp"
    PYTORCH = "pytorch"  # Library calls alone, torch.compile among them.


class Bottleneck(StrEnum):
    BANDWIDTH = "bandwidth"
    COMPUTE = "compute"
    LAUNCH = "launch"
    LATENCY = "latency"  # Far from every ceiling.


class Limits(Struct, frozen=True):
    """What one sandbox may use, all its processes together."""

    memory: int | None = None  # Resident bytes. By default, half of the host's.
    processes: int = 128
    threads: int = 4096
    disk: int = 4 << 30
    output: int = 16 << 20
    build_seconds: float = 120.0  # The least that building and warming up get.


class Workload(Struct, frozen=True):
    axes: Axes  # Empty for a task that lists no workloads.
    weight: float  # A task's weights add up to 1.

    @property
    def name(self) -> str:
        """Sorted, since PostgreSQL's JSON keeps no order."""
        return ", ".join(f"{axis}={self.axes[axis]}" for axis in sorted(self.axes))


class Job(Struct, frozen=True):
    task: str
    kernel: str | None = None  # None vets, times and profiles the reference alone, at a speedup of 1.
    device: str = "cpu"  # "cpu" or "cuda:N"
    precision: Precision = Precision.STANDARD
    mode: Mode = Mode.EVAL
    gradients: bool = False
    timeout: float = 60.0
    compile_baseline: bool = False
    extension: bool = False  # Build the runtime's `cuda` and `cpp` sources as torch extensions.
    limits: Limits = Limits()
    workload: int | None = None  # Judge on this entry of WORKLOADS alone, and on no unseen size.
    incumbent: str | None = None  # A kernel to check and time as a further baseline.
    counters: bool = True  # Read a GPU's hardware counters, which keeps it from other verdicts for about a second.

    @property
    def build_timeout(self) -> float:
        return max(4 * self.timeout, self.limits.build_seconds)


class DeviceInfo(Struct, frozen=True):
    id: str  # On this host: "cpu" or "cuda:N".
    kind: str  # "cpu" or "cuda"
    name: str
    stack: str  # The versions that a timing depends on.
    memory: int
    processors: int  # Multiprocessors or threads.
    cache: int  # Bytes of the last level.
    architecture: str  # "sm_90", or a CPU's widest vector instructions, such as "AVX512".
    shared_memory: int = 0  # The most that a block can ask for.


class TensorInfo(Struct, frozen=True):
    shape: list[int]
    dtype: str


class Facts(Struct, frozen=True):
    """What one call of the reference does."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    dtype: str  # Of the largest floating-point tensor, such as "float32".
    operators: dict[str, int]  # Calls by ATen name, such as "addmm". Views are left out.
    flops: int  # In matrix products, convolutions and attention.
    compulsory_bytes: int  # Inputs, weights and outputs, each moved once.
    weight_bytes: int


class ProbeResult(Struct, frozen=True):
    kind: str
    kernel_error: float
    reference_error: float
    allowed: float


class Timing(Struct, frozen=True):
    kernel_ms: float
    eager_ms: float
    low: float  # The 95% interval of the speedup.
    high: float
    calls: int
    peak_bytes: int
    eager_peak_bytes: int
    clock: str  # "fine" if the arbiter's clock bore out the timer in the kernel's process, else "arbiter".
    empty_call_ms: float = 0.0  # What the arbiter's clock shows beyond a call's own time.
    compile_ms: float | None = None
    compile_error: str = ""
    incumbent_ms: float | None = None
    incumbent_error: str = ""
    tf32_ms: float | None = None  # Eager with TF32 on. Timed with torch.compile, for a float32 task on a GPU.
    disturbed: bool = False  # Other programs were busy on a CPU's cores.

    @property
    def caution(self) -> str:
        return "Other programs were busy during this timing, so it may be far outside its interval." * self.disturbed


class KernelTime(Struct, frozen=True):
    """One GPU kernel, or on a CPU one operator, over a single call."""

    name: str
    ms: float
    launches: int
    own: bool
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    block_threads: int = 0
    occupancy: float = 0.0
    counters: dict[str, float] = {}  # From Nsight Compute.


class Profile(Struct, frozen=True):
    kernels: list[KernelTime]  # Slowest first.
    launches: int
    own_share: float
    bytes_per_second: float  # Compulsory bytes over the measured time.
    flops_per_second: float
    bandwidth_share: float  # Of the ceilings measured on this device.
    compute_share: float
    limit_ms: float  # The time at those ceilings.
    bottleneck: Bottleneck


class WorkloadResult(Workload, frozen=True):
    speedup: float
    speedup_vs_compile: float | None
    speedup_vs_incumbent: float | None
    facts: Facts
    probes: list[ProbeResult]
    timing: Timing
    profile: Profile
    speedup_vs_tf32: float | None = None


class Verdict(Struct, frozen=True):
    """Over several workloads the times and speedups are weighted geomeans, and each probe shows its worst error.

    The facts and the profile are then those of the workload with the most weight.
    """

    verdict: Outcome
    reason: str = ""
    speedup: float | None = None
    speedup_vs_compile: float | None = None
    language: Language = Language.PYTORCH
    extension: bool = False  # Whether this was the torch extension build.
    device: DeviceInfo | None = None
    facts: Facts | None = None
    probes: list[ProbeResult] = []
    timing: Timing | None = None
    profile: Profile | None = None
    seconds: dict[str, float] = {}  # The judge's own time, by phase.
    speedup_vs_incumbent: float | None = None
    speedup_vs_tf32: float | None = None
    incumbent: str = ""  # The SHA-256 of the job's incumbent.
    workloads: list[WorkloadResult] = []  # In the task's order. Only with a pass, on a task that lists any.
    unseen: list[Axes] = []  # The sizes between them at which the kernel passed too.
    workload: int | None = None  # The job's. Such a verdict says nothing about the whole task.

    @property
    def heaviest(self) -> WorkloadResult | None:
        return max(self.workloads, key=lambda result: result.weight, default=None)

    @property
    def unseen_names(self) -> list[str]:
        return [Workload(axes, 0.0).name for axes in self.unseen]

    @property
    def worst(self) -> WorkloadResult | None:
        """The workload with the least speedup over eager."""
        return min(self.workloads, key=lambda result: result.speedup, default=None)
