"""Judges each task file against itself: every verdict should be `correct`, at a speedup of 1."""

import argparse
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from apps.benchmarks.judge.client import Judge, JudgeError
from apps.benchmarks.judge.source import decode
from apps.benchmarks.judge.verdict import Job, Outcome, Verdict
from kernelhub import paths

SAME = "ModelNew = Model\n"
# The comment makes the source new, so that no cache has it. The factor moves the last bit, so that no comparison is
# cut short by equal outputs.
WITH_CUDA = '''
from kernelhub.runtime import cuda

ops = cuda("""// NONCE
__global__ void nudge(float* x, long n) {
    long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (i < n) x[i] *= 1.0000001f;
}""")

def nudge(model, inputs, out):
    ops.nudge(out, out.numel(), grid=-(-out.numel() // 256), block=256)

def ModelNew(*arguments):
    model = Model(*arguments)
    model.register_forward_hook(nudge)
    return model
'''


class Row(msgspec.Struct):
    task: str
    seconds: float
    verdict: Verdict | None
    error: str = ""


def judge_itself(judge: Judge, device: str, path: Path, ending: str) -> Row:
    start, text = time.monotonic(), decode(path.read_bytes())
    try:
        verdict, error = judge.evaluate(Job(text, f"{text}\n{ending}", device)), ""
    except JudgeError as failure:
        verdict, error = None, str(failure)
    return Row(f"{path.parent.name}/{path.stem}", round(time.monotonic() - start, 2), verdict, error)


def outcome(row: Row) -> str:
    if row.verdict is None:
        return f"failed: {row.error}"
    return f"{row.verdict.speedup:.3f}" if row.verdict.speedup else f"{row.verdict.verdict}: {row.verdict.reason}"


def summarize(rows: list[Row]) -> None:
    speedups = [row.verdict.speedup for row in rows if row.verdict and row.verdict.speedup]
    refused = sum(bool(row.verdict and row.verdict.verdict == Outcome.TASK_ERROR) for row in rows)
    close = sum(abs(speedup - 1) <= 0.03 for speedup in speedups)
    print(f"{len(rows)} tasks: {len(speedups)} correct, {refused} refused, {len(rows) - len(speedups) - refused} other")
    print(f"{close} of {len(speedups)} within 3% of 1.0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--at-once", type=int, default=1)
    parser.add_argument("--results", type=Path, required=True, help="JSON Lines. Tasks already in it are skipped.")
    parser.add_argument("--with-cuda", action="store_true", help="Build a new CUDA kernel into each candidate.")
    options = parser.parse_args()
    start, ending = time.monotonic(), WITH_CUDA.replace("NONCE", uuid.uuid4().hex) if options.with_cuda else SAME
    options.results.touch()
    rows = msgspec.json.Decoder(Row).decode_lines(options.results.read_bytes())
    done = {row.task for row in rows}
    with Judge(paths.home(), compilers=False) as judge, ThreadPoolExecutor(options.at_once) as pool:
        device = judge.resolve(options.device)

        def work(path: Path) -> None:
            rows.append(row := judge_itself(judge, device, path, ending))
            with options.results.open("ab") as file:
                file.write(msgspec.json.encode(row) + b"\n")
            print(f"{row.task[:40]:<40} {row.seconds:5.1f} s  {outcome(row)}", flush=True)

        list(pool.map(work, [path for path in options.tasks if f"{path.parent.name}/{path.stem}" not in done]))
    summarize(rows)
    print(f"{time.monotonic() - start:.1f} s in all, the start of the fork server included")


if __name__ == "__main__":
    main()
