"""The one matrix product under linear layers and attention: a few rows by WIDTH columns, summed in registers.

The right side is bfloat16 with rows 2k and 2k+1 interleaved, so that one int32 holds a column's pair.
AVX-512 BF16 multiplies pairs directly. Elsewhere a shift or a mask widens each half without loss.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from reprefix.engine.cpu.simd import (
    BFLOAT,
    FLOATS,
    HAS_DOT,
    I32,
    I64,
    INTS,
    LANES,
    broadcast,
    call,
    instruction,
    multiply_add,
    read,
    write,
)

WIDTH = 2 * LANES
ROWS = 8 if LANES == 16 else 6  # as many as leave registers for the operands
PAIR_BYTES = 4 * WIDTH
_LINE_BYTES = 64
_PAIRS = ir.VectorType(BFLOAT, 2 * LANES)


@instruction(types.void)
def tile(builder: ir.IRBuilder, rows: ir.Value, *args: ir.Value) -> None:
    """tile(rows, pairs, left, left_stride, right, right_stride, out, out_stride, add, ahead, ahead_step)

    Sets `out` to the product of `rows` (up to ROWS) rows of `left` with `pairs` row pairs of `right`, or
    adds the product to it. Each pair also prefetches `ahead_step` more bytes from `ahead`.
    """
    signature = ir.FunctionType(ir.VoidType(), [rows.type, *(arg.type for arg in args)])
    function = cgutils.get_or_insert_function(builder.module, signature, "reprefix_tile")
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        _emit_cases(function)
    builder.call(function, [rows, *args])


def _emit_cases(function: ir.Function) -> None:
    builder = ir.IRBuilder(function.append_basic_block())
    rows, *args = function.args
    bodies = [function.append_basic_block() for _ in range(ROWS)]
    switch = builder.switch(rows, bodies[-1])
    for count, body in enumerate(bodies, 1):
        switch.add_case(I64(count), body)
        builder.position_at_end(body)
        _emit_product(builder, count, *args)
        builder.ret_void()


def _emit_product(builder: ir.IRBuilder, rows: int, *args: ir.Value) -> None:
    pairs, left, left_stride, right, right_stride, out, out_stride, add, ahead, ahead_step = args
    lefts = [builder.gep(left, [builder.mul(left_stride, I64(row))]) for row in range(rows)]
    outs = [builder.gep(out, [builder.mul(out_stride, I64(row))]) for row in range(rows)]
    halves = (I64(0), I64(LANES))
    sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in halves] for _ in range(rows)]
    cells = [(outs[row], at, sums[row][half]) for row in range(rows) for half, at in enumerate(halves)]
    with builder.if_then(add):
        for base, at, total in cells:
            builder.store(read(builder, base, at), total)
    with cgutils.for_range(builder, pairs) as loop:
        _prefetch(builder, ahead, builder.mul(loop.index, ahead_step))
        pair = builder.gep(right, [builder.mul(loop.index, right_stride)])
        columns = [read(builder, pair, at, INTS) for at in halves]
        (_dot_pair if HAS_DOT else _widen_pair)(
            builder, lefts, builder.mul(loop.index, I64(2)), columns, sums
        )
    for base, at, total in cells:
        write(builder, base, at, builder.load(total))


def _prefetch(builder: ir.IRBuilder, base: ir.Value, offset: ir.Value) -> None:
    start = builder.gep(builder.bitcast(base, cgutils.voidptr_t), [offset])
    for line in range(0, PAIR_BYTES, _LINE_BYTES):
        call(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            builder.gep(start, [I64(line)]),
            I32(0),
            I32(2),
            I32(1),
        )


def _dot_pair(
    builder: ir.IRBuilder,
    lefts: list[ir.Value],
    at: ir.Value,
    columns: list[ir.Value],
    sums: list[list[ir.Value]],
) -> None:
    for left, totals in zip(lefts, sums, strict=True):
        factor = builder.bitcast(broadcast(builder, read(builder, left, at, I32)), _PAIRS)
        for column, total in zip(columns, totals, strict=True):
            operands = builder.load(total), builder.bitcast(column, _PAIRS), factor
            builder.store(call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, *operands), total)


def _widen_pair(
    builder: ir.IRBuilder,
    lefts: list[ir.Value],
    at: ir.Value,
    columns: list[ir.Value],
    sums: list[list[ir.Value]],
) -> None:
    evens = [builder.shl(column, INTS(16)) for column in columns]
    odds = [builder.and_(column, INTS(-0x10000)) for column in columns]
    for offset, widened in enumerate((evens, odds)):
        for left, totals in zip(lefts, sums, strict=True):
            factor = broadcast(builder, read(builder, left, builder.add(at, I64(offset)), ir.FloatType()))
            for column, total in zip(widened, totals, strict=True):
                product = multiply_add(builder, builder.bitcast(column, FLOATS), factor, builder.load(total))
                builder.store(product, total)
