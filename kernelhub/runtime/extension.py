"""The build that confirms a winner: a torch extension with a generated binding.

The kernel's own source is compiled apart from the binding, so that neither nvcc nor the kernel sees torch's headers.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch

from . import toolchain
from .quick import Launcher
from .signature import Parameter, Signature

BINDING = """\
#include <ATen/core/Tensor.h>
#include <torch/library.h>
{headers}
static void* address(const std::optional<at::Tensor>& tensor) {{ return tensor ? tensor->data_ptr() : nullptr; }}
{functions}
TORCH_LIBRARY_IMPL({namespace}, {key}, m) {{
{registrations}
}}
"""
CURRENT_STREAM = """\
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
extern "C" AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device, void** stream);
static void* current_stream() {
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(-1, &stream) == 0, "CUDA has no current stream");
  return stream;
}
"""
CUDA_LAUNCH = """\
  if (launch[6] > 48 << 10) cudaFuncSetAttribute({name}, cudaFuncAttributeMaxDynamicSharedMemorySize, launch[6]);
  {name}<<<dim3(launch[0], launch[1], launch[2]), dim3(launch[3], launch[4], launch[5]), launch[6],
           (cudaStream_t)stream>>>({arguments});
  const cudaError_t status = cudaGetLastError();
  return status ? cudaGetErrorName(status) : nullptr;"""
# torch adds these for its own half types. The quick build has none of them.
TORCH_DEFINES = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
C_TYPES = {"Tensor": "void*", "int": "int64_t", "float": "double", "bool": "bool"}
CTYPES = {"Tensor": ctypes.c_void_p, "int": ctypes.c_int64, "float": ctypes.c_double, "bool": ctypes.c_bool}


def build(
    namespace: str, language: str, source: str, flags: Sequence[str], signatures: list[Signature]
) -> dict[str, Launcher]:
    """Implement the operators under `namespace`, and return their functions for callers that need no dispatcher."""
    from torch.utils.cpp_extension import load

    on_gpu = language == "cuda"
    architecture = toolchain.cuda_architecture() if on_gpu else ""
    files = {
        "binding.cpp": BINDING.format(
            headers=CURRENT_STREAM if on_gpu else "",
            functions="\n".join(map(_operator, signatures)),
            namespace=namespace,
            key="CUDA" if on_gpu else "CPU",
            registrations="\n".join(f'  m.impl("{s.name}", &call_{s.name});' for s in signatures),
        ),
        "kernel.cu" if on_gpu else "kernel.cpp": toolchain.with_prelude(language, source)
        + "\n".join(map(_entry, signatures)),
    }
    folder = toolchain.build_folder(files, tuple(flags), architecture)
    with toolchain.building(folder):
        for name, text in files.items():
            if not (folder / name).exists():
                (folder / name).write_text(text)
        path = load(
            namespace,
            [str(folder / name) for name in files],
            extra_cflags=["-O1"] if on_gpu else [*toolchain.CPP_FLAGS, *flags],
            extra_cuda_cflags=[
                f"-gencode=arch=compute_{architecture},code=sm_{architecture}",
                *(f"-U__CUDA_NO_{name}__" for name in TORCH_DEFINES),
                *flags,
            ],
            extra_ldflags=[] if on_gpu else ["-fopenmp"],
            build_directory=str(folder),
            is_python_module=False,
        )
    library = ctypes.CDLL(path)
    return {signature.name: _launcher(library[f"kernelhub_{signature.name}"], signature) for signature in signatures}


def _launcher(entry: Any, signature: Signature) -> Launcher:
    entry.restype, types = ctypes.c_char_p, [CTYPES[parameter.schema_type] for parameter in signature.parameters]
    if signature.device != "cuda":
        entry.argtypes = types
        return entry
    entry.argtypes, pack = [*types, ctypes.c_char_p, ctypes.c_void_p], struct.Struct("7q").pack

    def launch(*arguments: Any) -> None:
        stream = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
        if error := entry(*arguments[:-1], pack(*arguments[-1]), stream):
            raise RuntimeError(f"{signature.name} failed to launch: {error.decode()}")

    return launch


def _declaration(signature: Signature) -> str:
    """The C function that joins the two files. It returns the name of an error, or null."""
    items = [f"{C_TYPES[parameter.schema_type]} a{i}" for i, parameter in enumerate(signature.parameters)]
    items += ["const int64_t* launch", "void* stream"] * (signature.device == "cuda")
    return f'extern "C" const char* kernelhub_{signature.name}({", ".join(items)})'


def _entry(signature: Signature) -> str:
    arguments = ", ".join(f"({p.type}{'*' * p.pointer})a{i}" for i, p in enumerate(signature.parameters))
    template = CUDA_LAUNCH if signature.device == "cuda" else "  {name}({arguments});\n  return nullptr;"
    return f"{_declaration(signature)} {{\n{template.format(name=signature.name, arguments=arguments)}\n}}"


def _torch_type(parameter: Parameter) -> str:
    return "const std::optional<at::Tensor>&" if parameter.pointer else C_TYPES[parameter.schema_type]


def _operator(signature: Signature) -> str:
    name, numbered = signature.name, list(enumerate(signature.parameters))
    parameters = [f"{_torch_type(parameter)} a{i}" for i, parameter in numbered]
    arguments = [f"address(a{i})" if parameter.pointer else f"a{i}" for i, parameter in numbered]
    if signature.device == "cuda":
        parameters.append("at::IntArrayRef launch")
        arguments += ["launch.data()", "current_stream()"]
    return (
        f"{_declaration(signature)};\n"
        f"static void call_{name}({', '.join(parameters)}) {{\n"
        f"  const char* error = kernelhub_{name}({', '.join(arguments)});\n"
        f'  TORCH_CHECK(!error, "{name} failed to launch: ", error);\n}}'
    )
