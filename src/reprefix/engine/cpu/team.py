"""Runs a kernel on every thread of PyTorch's OpenMP pool.

Numba's `parallel` would start a second pool, and two pools that spin while they wait starve each other.
"""

import ctypes
from collections.abc import Callable
from typing import Any, cast

import torch
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from reprefix.engine.cpu.simd import I32, I64, Function, call, instruction

_SYMBOLS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


def link_openmp() -> bool:
    """Let kernels call the OpenMP runtime that PyTorch loaded. False if it has none."""
    library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, name) for name in _SYMBOLS):
        return False
    for name in _SYMBOLS:
        binding.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    return True


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. The machine code is kept on disk for the next start."""
    return cast(Function, njit(cache=True, nogil=True, no_cfunc_wrapper=True, error_model="numpy")(function))


@intrinsic  # type: ignore[untyped-decorator]
def fork(typing: Any, work: Any, args: Any) -> tuple[Any, Callable[..., ir.Value]]:
    """Call the routine `work(*args)` on each thread, and wait for them all."""
    work_signature = work.get_call_type(typing, tuple(args), {})

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        packed = cgutils.alloca_once_value(builder, values[1])
        name = builder.module.get_unique_name(f"{builder.function.name}.thread")
        entry = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]), name)
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.bitcast(entry.args[0], packed.type)))
        compiled = work.dispatcher.get_compile_result(work_signature)
        context.add_linking_libs([compiled.library])
        context.call_internal_no_propagate(inner, compiled.fndesc, work_signature, unpacked)
        inner.ret_void()
        pointers = [builder.bitcast(pointer, cgutils.voidptr_t) for pointer in (entry, packed)]
        call(builder, "GOMP_parallel", ir.VoidType(), *pointers, I32(0), I32(0))
        return context.get_dummy_value()

    return types.void(work, args), emit


@instruction(types.UniTuple(types.int64, 2))
def share(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """This thread's even share of `count` items, as start and stop."""
    thread, threads = (
        builder.sext(call(builder, name, I32), I64) for name in ("omp_get_thread_num", "omp_get_num_threads")
    )
    edges = [
        builder.sdiv(builder.mul(count, index), threads) for index in (thread, builder.add(thread, I64(1)))
    ]
    return cgutils.pack_array(builder, edges)


@instruction(types.int64)
def claim(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    """The next number from a counter that the threads share."""
    return builder.atomic_rmw("add", counter, I64(1), "monotonic")


@instruction(types.void)
def barrier(builder: ir.IRBuilder) -> None:
    call(builder, "GOMP_barrier", ir.VoidType())
