"""Applies the shipped recipes to tasks, one more at a time, and prints each kernel's error and speedup.

A quick look for someone who is writing a recipe. It has no sandbox, so give it only tasks that you trust, and its
figures are not verdicts: it tries one set of weights and inputs of mixed signs at scales 1 and 16.
"""

import argparse
import copy
import multiprocessing
import statistics
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._dynamo  # Export needs it, and each forked builder would import it again.
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves, tree_map_only

from apps.benchmarks.judge import loading
from apps.benchmarks.judge.verdict import Job, Mode
from apps.memory.recipes import engine, tracing
from apps.memory.recipes.client import Recipe

LIBRARY = Path(engine.__file__).parents[1] / "library"
SCALES = (1, 16)
SAMPLED = 1 << 24  # Over this many elements, float64 is run on the first samples alone.


def kernels(path, options):
    """Each matching recipe with the kernel that ends in it, built so that the cache holds it."""
    try:
        program = tracing.trace(Job(path.read_text(), device=options.device))
        shipped = [Recipe(file.parent.name, file.read_text()) for file in LIBRARY.glob("*/*/recipe.py")]
        applied = []
        for recipe in engine.in_order([recipe for recipe in shipped if recipe.slug not in options.skip]):
            applied += [recipe] * len(engine.changing(program, applied, [recipe]))
        stages = [applied[: count + 1] for count in range(len(applied))][-options.last :]
        files = [engine.kernel_file(program, recipes) for recipes in stages]
        for source in files:
            loading.load(source, "kernel")
        names = ["+".join(r.slug for r in recipes[-1 if number else 0 :]) for number, recipes in enumerate(stages)]
        return path, list(zip(names, files, strict=True))
    except Exception:  # noqa: BLE001 - The traceback is the result.
        print(f"{path.name}\n{traceback.format_exc(limit=-4)}", flush=True)
        return path, []


def milliseconds(model, inputs):
    cache = torch.empty(1 << 25, device=inputs[0].device)
    wait, times = torch.cuda.synchronize if cache.is_cuda else lambda: None, []
    while len(times) < 3 or (len(times) < 15 and sum(times) < 0.05):
        cache.zero_()
        wait()
        start = time.perf_counter()
        model(*inputs)
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def error(result, exact):
    pairs = zip(tree_leaves(result), tree_leaves(exact), strict=True)
    pairs = [(got[: len(wanted)] if wanted.dim() else got, wanted) for got, wanted in pairs]
    return max(((a - b).abs() / (b.abs() + b.square().mean().sqrt() + 1e-300)).max().item() for a, b in pairs)


def floats(change, values):
    return tree_map_only(torch.Tensor, lambda x: change(x) if x.is_floating_point() else x, values)


def in_float64(model, inputs, result):
    batch, first = inputs[0].shape[:1], tree_leaves(result)[0]
    if max(inputs[0].numel(), first.numel()) > SAMPLED and first.shape[:1] == batch:
        count = max(1, SAMPLED * batch[0] // max(inputs[0].numel(), first.numel()))
        same = [isinstance(x, torch.Tensor) and x.shape == inputs[0].shape and first.dim() != 2 for x in inputs]
        same = [
            True,
            *(alike or getattr(x, "dtype", None) == torch.bool for alike, x in zip(same[1:], inputs[1:], strict=True)),
        ]
        inputs = [x[:count] if alike else x for x, alike in zip(inputs, same, strict=True)]
    return copy.deepcopy(model).double()(*floats(torch.Tensor.double, inputs))


def breakdown(model, inputs):
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        model(*inputs)
        torch.cuda.synchronize()
    events = sorted(recorded.key_averages(), key=lambda event: -event.device_time_total)[:5]
    return " ".join(
        f"{e.key.removeprefix('void ').removeprefix('fused_')[:26]}*{e.count}={e.device_time_total:.0f}" for e in events
    )


@torch.no_grad()
def check(path, stages, options):
    model, inputs = loading.reference(path.read_text(), options.device, Mode.EVAL)
    inputs = floats(lambda x: x.mul_(torch.empty_like(x, dtype=torch.int8).random_(2).mul_(2).sub_(1)), inputs)

    def scaled(scale):
        return floats(lambda x: x * scale, inputs) if scale != 1 else inputs

    answers = {scale: in_float64(model, scaled(scale), model(*inputs)) for scale in SCALES}

    def errors(module):
        return "/".join(f"{error(module(*scaled(scale)), exact):.0e}" for scale, exact in answers.items())

    @torch.no_grad()
    def stage(name, source):
        kernel = loading.load(source, "kernel")
        new = loading.instantiate(kernel, kernel.ModelNew, options.device, Mode.EVAL)
        found, spent = errors(new), milliseconds(new, inputs)
        print(f" {name.replace('generated_', '')[:60]} {found} {spent:.3f}ms {eager / spent:.2f}x", flush=True)
        if source == stages[-1][1] and options.device != "cpu":
            print("  us:", breakdown(new, inputs), flush=True)

    print(f"{path.parent.name[-1]}/{path.name[:24]} {errors(model)} {(eager := milliseconds(model, inputs)):.3f}ms")
    for name, source in stages:
        with ThreadPoolExecutor(1) as thread:  # cuDNN remembers its choices for each thread.
            thread.submit(stage, name, source).result()


def check_all(work, done, options):
    """Ends at the first error, which may have spoiled CUDA for this process."""
    for path, stages in work[done.value :]:
        done.value += 1
        try:
            check(path, stages, options)
        except Exception:  # noqa: BLE001 - The traceback is the result.
            print(f"{path.name}\n{traceback.format_exc(limit=-2)[-900:]}", flush=True)
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--seconds", type=float, default=60, help="stop after this long")
    parser.add_argument("--last", type=int, default=99, help="measure only this many of a task's kernels")
    parser.add_argument("--skip", nargs="*", default=["compile_remainder"], help="recipes to leave out")
    parser.add_argument("--builders", type=int, default=min(12, multiprocessing.cpu_count()))
    options = parser.parse_args()
    sys.setrecursionlimit(engine.DEPTH)
    start, fork = time.monotonic(), multiprocessing.get_context("fork")
    with fork.Pool(options.builders, maxtasksperchild=1) as pool:
        waiting = [pool.apply_async(kernels, (path, options)) for path in options.tasks]
        for result in waiting:
            result.wait(max(0, start + options.seconds / 2 - time.monotonic()))
        work = [result.get() for result in waiting if result.ready() and result.get()[1]]
    print(f"{len(work)} of {len(options.tasks)} tasks have kernels after {time.monotonic() - start:.0f} s", flush=True)
    done = fork.Value("i", 0, lock=False)
    while done.value < len(work) and (left := start + options.seconds - time.monotonic()) > 0:
        process = fork.Process(target=check_all, args=(work, done, options))
        process.start()
        process.join(left)
        process.kill()


if __name__ == "__main__":
    main()
