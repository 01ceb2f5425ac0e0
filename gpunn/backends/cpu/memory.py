"""Raw memory for compiled code: typed pointers, structures, calls by address and atomic words.

NumPy arrays would bring reference counts and shape arithmetic into every call, and several times the
compile time. Python keeps each array alive while compiled code holds its address.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_cast,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from gpunn.backends.cpu.machine import CACHE_LINE

I32, I64 = ir.IntType(32), ir.IntType(64)


def instruction(
    result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]
) -> tuple[Any, Callable[..., Any]]:
    """What an `@intrinsic` returns, where `emit(builder, *values)` builds its code."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        value = emit(builder, *values)
        return context.get_dummy_value() if result is types.void else value

    return result(*arguments), generate


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


class Pointer(types.CPointer):
    """A C pointer that also supports `pointer + elements`, is false when null, and is set from an address."""

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.unsafe if other == types.int64 else None


register_model(Pointer)(models.PointerModel)


@lower_cast(types.int64, Pointer)
def _from_address(context: Any, builder: Any, source: Any, target: Pointer, address: Any) -> Any:
    return builder.inttoptr(address, context.get_value_type(target))


@type_callable(operator.add)
def _type_advance(_: Any) -> Any:
    return lambda p, n: p if isinstance(p, Pointer) and isinstance(n, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@type_callable(bool)
def _type_is_set(_: Any) -> Any:
    return lambda p: types.boolean if isinstance(p, Pointer) else None


@lower_builtin(bool, Pointer)
def _is_set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


class Struct(types.Type):
    """The address of a structure whose fields are all eight bytes wide. `records` makes them in Python."""

    def __init__(self, **fields: Any) -> None:
        self.fields = fields
        super().__init__(f"Struct({', '.join(f'{name}: {kind}' for name, kind in fields.items())})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"Struct{sum(self.name.encode())}", ()

    def records(self, count: int) -> np.ndarray:
        layout = [(name, "f8" if kind == types.float64 else "i8") for name, kind in self.fields.items()]
        return aligned_zeros(count * len(layout), np.dtype("i8")).view(layout)


@register_model(Struct)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Struct) -> None:
        super().__init__(manager, kind, I64)


@infer_getattr
class _StructFields(AttributeTemplate):
    key = Struct

    def generic_resolve(self, kind: Struct, name: str) -> Any:
        return kind.fields.get(name)


def _field(context: Any, builder: Any, kind: Struct, address: Any, name: str) -> Any:
    offset = I64(8 * list(kind.fields).index(name))
    return builder.inttoptr(
        builder.add(address, offset), context.get_value_type(kind.fields[name]).as_pointer()
    )


@lower_getattr_generic(Struct)
def _get_field(context: Any, builder: Any, kind: Struct, address: Any, name: str) -> Any:
    return builder.load(_field(context, builder, kind, address, name))


@lower_setattr_generic(Struct)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    kind, given = signature.args
    value = context.cast(builder, values[1], given, kind.fields[name])
    builder.store(value, _field(context, builder, kind, values[0], name))


@intrinsic
def view(_: Any, address: Any, kind: Any) -> Any:
    """An integer address as the `Pointer` or `Struct` type `kind`."""
    target = kind.instance_type

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        is_pointer = isinstance(target, Pointer)
        return builder.inttoptr(values[0], context.get_value_type(target)) if is_pointer else values[0]

    return target(types.int64, kind), generate


@intrinsic
def address_in(_: Any, pointer: Any) -> Any:
    return instruction(types.int64, (pointer,), lambda builder, p: builder.ptrtoint(p, I64))


@intrinsic
def data_of(_: Any, identity: Any) -> Any:
    """The address of the data of the NumPy array with this `id`, or 0 for 0.

    This is `PyArray_DATA`: the first field after the object header, fixed by NumPy's binary interface.
    Asking Python for it would cost more than a small network's whole forward pass.
    """

    def emit(builder: Any, array: Any) -> Any:
        result = cgutils.alloca_once_value(builder, I64(0))
        with builder.if_then(builder.icmp_unsigned("!=", array, I64(0))):
            field = builder.inttoptr(builder.add(array, I64(object.__basicsize__)), I64.as_pointer())
            builder.store(builder.load(field), result)
        return builder.load(result)

    return instruction(types.int64, (types.int64,), emit)


@intrinsic(prefer_literal=True)
def on_stack(_: Any, like: Any, count: Any) -> Any:
    """Room for `count` elements of the type that `like` points to, until the function returns."""

    def emit(builder: Any, pointer: Any, _: Any) -> Any:
        room = cgutils.alloca_once(builder, pointer.type.pointee, count.literal_value)
        room.align = CACHE_LINE
        return room

    return instruction(like, (like, count), emit) if isinstance(count, types.IntegerLiteral) else None


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the function that `compiler.address_of` gave, with a tuple of arguments."""

    def emit(builder: Any, function: Any, packed: Any) -> Any:
        values = cgutils.unpack_tuple(builder, packed)
        kind = ir.FunctionType(ir.DoubleType(), [value.type for value in values])
        return builder.call(builder.inttoptr(function, kind.as_pointer()), values)

    return instruction(types.float64, (types.int64, arguments), emit)


def emit_prefetch(builder: Any, pointer: Any, level: int) -> None:
    """Ask for a cache line in the cache of this level. Any address is safe."""
    line = builder.bitcast(pointer, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return instruction(types.void, (pointer,), lambda builder, p: emit_prefetch(builder, p, 2))


@intrinsic
def atomic_read(_: Any, word: Any) -> Any:
    return instruction(types.int64, (word,), lambda builder, p: builder.load_atomic(p, "acquire", 8))


@intrinsic
def atomic_write(_: Any, word: Any, value: Any) -> Any:
    return instruction(types.void, (word, types.int64), lambda b, p, v: b.store_atomic(v, p, "release", 8))


@intrinsic
def atomic_add(_: Any, word: Any, value: Any) -> Any:
    return instruction(types.void, (word, types.int64), lambda b, p, v: b.atomic_rmw("add", p, v, "acq_rel"))


@intrinsic
def atomic_replace(_: Any, word: Any, expected: Any, value: Any) -> Any:
    """Write `value` if the word still holds `expected`, and say whether it did."""

    def emit(builder: Any, *operands: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*operands, "acq_rel", "acquire"), 1)

    return instruction(types.boolean, (word, types.int64, types.int64), emit)


def aligned_zeros(count: int, dtype: np.dtype) -> np.ndarray:
    raw = np.zeros(count * dtype.itemsize + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + count * dtype.itemsize].view(dtype)
