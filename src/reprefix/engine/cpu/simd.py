"""A vector of float32 for Numba, as wide as this processor's registers.

Arrays are C-contiguous and are addressed by flat offset, without bounds checks. uint16 holds bfloat16.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Array = np.ndarray[Any, Any]
Function = TypeVar("Function", bound=Callable[..., Any])
Emitter = Callable[..., ir.Value]

FEATURES = frozenset((config.CPU_FEATURES or get_host_cpu_features()).split(","))
LANES = 16 if "+avx512f" in FEATURES else 8
HAS_DOT = "+avx512bf16" in FEATURES
OPERAND = np.uint16 if HAS_DOT else np.float32  # what the left side of a product is kept in
_ROUND_DOWN = 0b1001  # and raise no precision flag


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


I32, I64, BFLOAT = ir.IntType(32), ir.IntType(64), _BFloat()
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)


class Vector(types.Type):  # type: ignore[misc]
    pass


vector = Vector("vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, FLOATS)


def routine(function: Function) -> Function:
    """Compile a function that only kernels call. It allocates nothing, so it counts no references."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy", "_nrt": False}
    return cast(Function, njit(**options)(function))


def instruction(result: Any) -> Callable[[Emitter], Any]:
    """Make a Numba function of one that emits IR. Arrays reach it as pointers, and integers in 64 bits."""

    def define(emit: Emitter) -> Any:
        def name(*args: Any) -> None:
            raise TypeError(f"{emit.__name__} runs only inside a kernel")

        @lower_builtin(name, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            values = [_plain(context, builder, *pair) for pair in zip(signature.args, args, strict=True)]
            emitted = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else emitted

        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = name

            def generic(self, args: Any, keywords: Any) -> Any:
                return result(*args)

        infer_global(name, types.Function(Typing))
        return name

    return define


def _plain(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> ir.Value:
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    if isinstance(kind, types.Integer | types.Float):
        return context.cast(
            builder, value, kind, types.int64 if isinstance(kind, types.Integer) else types.float32
        )
    return value


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def read(builder: ir.IRBuilder, base: ir.Value, at: ir.Value, kind: ir.Type = FLOATS) -> ir.Value:
    return builder.load(builder.bitcast(builder.gep(base, [at]), kind.as_pointer()), align=2)


def write(builder: ir.IRBuilder, base: ir.Value, at: ir.Value, value: ir.Value) -> None:
    if base.type.pointee == ir.IntType(16):
        value = _to_bfloat(builder, value)
    builder.store(value, builder.bitcast(builder.gep(base, [at]), value.type.as_pointer()), align=2)


def _to_bfloat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Round to the nearest, ties to even."""
    halves = ir.VectorType(ir.IntType(16), LANES)
    if HAS_DOT:
        rounded = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), value)
        return builder.bitcast(rounded, halves)
    bits = builder.bitcast(value, INTS)
    odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    return builder.trunc(builder.lshr(builder.add(builder.add(bits, odd), INTS(0x7FFF)), INTS(16)), halves)


def broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return builder.shuffle_vector(first, first, INTS(0))


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _fold(builder: ir.IRBuilder, value: ir.Value, combine: Emitter) -> ir.Value:
    """Combine all lanes, leaving the result in each."""
    for bit in range(LANES.bit_length() - 1):
        swapped = builder.shuffle_vector(value, value, INTS([lane ^ (1 << bit) for lane in range(LANES)]))
        value = combine(builder, value, swapped)
    return value


load = instruction(vector)(read)
store = instruction(types.void)(write)
splat = instruction(vector)(broadcast)
fma = instruction(vector)(multiply_add)
maximum = instruction(vector)(_larger)
lane_max = instruction(vector)(lambda builder, value: _fold(builder, value, _larger))
lane_sum = instruction(vector)(lambda builder, value: _fold(builder, value, ir.IRBuilder.fadd))
sqrt = instruction(vector)(lambda builder, value: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, value))


@instruction(types.boolean)
def any_above(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    mask = builder.bitcast(builder.fcmp_ordered(">", a, b), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


@instruction(vector)
def exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Two to the power of a finite x, to about one part in 10,000. Far enough below zero it is exactly 0."""
    if LANES == 16:
        every_lane = FLOATS(None), ir.IntType(16)(-1), I32(4)
        fraction = call(
            builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, I32(_ROUND_DOWN), *every_lane
        )
        return call(
            builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, _cubic(builder, fraction), x, *every_lane
        )
    x = _larger(builder, x, FLOATS(-127.0))
    x = builder.select(builder.fcmp_ordered("<", x, FLOATS(127.0)), x, FLOATS(127.0))
    whole = call(builder, f"llvm.floor.v{LANES}f32", FLOATS, x)
    power = builder.shl(builder.add(builder.fptosi(whole, INTS), INTS(127)), INTS(23))
    return builder.fmul(_cubic(builder, builder.fsub(x, whole)), builder.bitcast(power, FLOATS))


def _cubic(builder: ir.IRBuilder, fraction: ir.Value) -> ir.Value:
    """Two to the power of a number between 0 and 1."""
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, 3, (0, 1)).convert(kind=np.polynomial.Polynomial)
    series, *terms = [FLOATS(float(term)) for term in reversed(fit.coef)]
    for term in terms:
        series = multiply_add(builder, series, fraction, term)
    return series


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def scratch(typing: Any, count: Any, kind: Any) -> Any:
    """A pointer to `count` items on the stack. `count` is a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        pointer = cgutils.alloca_once(builder, context.get_data_type(kind.dtype), count.literal_value)
        pointer.align = 64
        return pointer

    return types.CPointer(kind.dtype)(count, kind), emit


@intrinsic  # type: ignore[untyped-decorator]
def address(typing: Any, base: Any, at: Any) -> Any:
    """A pointer to an item of an array or pointer."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.gep(_plain(context, builder, base, args[0]), [args[1]])

    return types.CPointer(base.dtype)(base, types.int64), emit


def _define_operator(symbol: Callable[[Any, Any], Any], emit: Emitter) -> None:
    type_callable(symbol)(lambda context: lambda a, b: vector if a == b == vector else None)
    lower_builtin(symbol, Vector, Vector)(lambda context, builder, signature, args: emit(builder, *args))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
