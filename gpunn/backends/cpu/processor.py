"""Instructions that steer the processor itself: waiting politely, and flushing denormal numbers."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpunn.backends.cpu.machine import IS_X86
from gpunn.backends.cpu.memory import I32, I64, call_llvm, instruction

FLUSH_DENORMALS = 0x8040  # MXCSR's FTZ and DAZ bits


@intrinsic
def pause(_: Any) -> Any:
    """One turn of a spinning wait."""

    def emit(builder: Any) -> None:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        else:
            builder.fence("seq_cst")

    return instruction(types.void, (), emit)


@intrinsic
def yield_core(_: Any) -> Any:
    """Let another thread have this core, if one is waiting for it."""
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return instruction(types.void, (), lambda builder: call_llvm(builder, name, I32))


def _control_register(builder: Any, action: str, value: Any) -> Any:
    slot = cgutils.alloca_once_value(builder, builder.trunc(value, I32))
    if IS_X86:  # other processors handle denormals at full speed
        call_llvm(builder, f"llvm.x86.sse.{action}", ir.VoidType(), builder.bitcast(slot, cgutils.voidptr_t))
    return builder.zext(builder.load(slot), I64)


@intrinsic
def flush_denormals(_: Any) -> Any:
    """Treat denormals as zero in this thread, as the GPU does, and return the mode to restore.

    Adam's moments decay into them, and on x86 each can then cost a hundred cycles.
    """

    def emit(builder: Any) -> Any:
        mode = _control_register(builder, "stmxcsr", I64(0))
        _control_register(builder, "ldmxcsr", builder.or_(mode, I64(FLUSH_DENORMALS)))
        return mode

    return instruction(types.int64, (), emit)


@intrinsic
def restore_mode(_: Any, mode: Any) -> Any:
    return instruction(types.void, (types.int64,), lambda b, value: _control_register(b, "ldmxcsr", value))
