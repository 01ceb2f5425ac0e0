"""Compiling with NVRTC, which needs no GPU, and keeping the results on disk."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpunn.backends.cache import cache_folder

EXACT = ("--std=c++17",)
# Division and square roots within 2 ulp have no branches, which lets a thread overlap its Adam updates.
FOR_STEPS = (*EXACT, "--ftz=true", "--prec-div=false", "--prec-sqrt=false")


def compile_source(nvrtc: Any, source: str, options: Sequence[str], capability: int) -> tuple[bytes, str]:
    """Machine code and the compiler's log. For a card newer than NVRTC, PTX that the driver finishes."""
    supported = nvrtc.getSupportedArchs()
    native = capability in supported
    older = max((known for known in supported if known < capability), default=capability)
    target = f"sm_{capability}" if native else f"compute_{older}"
    program = nvrtc.createProgram(source, "gpunn.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*options, f"--gpu-architecture={target}"))
        image = nvrtc.getCUBIN(program) if native else nvrtc.getPTX(program)
        # CuPy drops the last byte as if it ended a string, which leaves a cubin's ELF tables one byte short.
        return image + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program).strip()
        raise RuntimeError(f"NVRTC could not compile for {target}: {log or error}") from error
    finally:
        nvrtc.destroyProgram(program)


def compiled_file(nvrtc: Any, source: str, options: Sequence[str], capability: int) -> Path:
    """The compiled module, from the disk cache if it is there and whole."""
    key = _digest(repr((source, tuple(options), capability, nvrtc.getVersion())).encode())
    path = cache_folder("cuda") / f"{key}.bin"
    check = path.with_suffix(".sha256")  # the driver may crash on a damaged image
    if not (path.exists() and check.exists() and check.read_bytes() == _digest(path.read_bytes()).encode()):
        image, _ = compile_source(nvrtc, source, options, capability)
        _write_atomically(path, image)
        _write_atomically(check, _digest(image).encode())
    return path


def _write_atomically(path: Path, data: bytes) -> None:
    handle, partial = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(handle, "wb") as file:
        file.write(data)
    Path(partial).replace(path)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
