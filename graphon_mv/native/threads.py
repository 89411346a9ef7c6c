"""Running compiled code on torch's own OpenMP threads.

numba's parallel loops are not used. Starting their pool fixes multiprocessing's start method,
kills any forked child that then runs such a loop, and under conda adds TBB's threads to torch's.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from graphon_mv.native.compiling import INLINE

#: Fewer entries take only a microsecond or two, which is what it costs to wait for a thread.
_ENTRIES_PER_THREAD = 2048

# A symbol is also looked for in the libraries that this one needs, so in torch's OpenMP.
_torch = ctypes.CDLL(torch._C.__file__)
#: GNU's, LLVM's and Intel's OpenMP all have GNU's entry point, except on Windows.
HAS_OPENMP = hasattr(_torch, "GOMP_parallel")

if HAS_OPENMP:
    for _name in "GOMP_parallel", "omp_get_thread_num":
        _address = ctypes.cast(_torch[_name], ctypes.c_void_p).value
        llvmlite.binding.add_symbol(f"graphon_mv_{_name}", _address)

# Threads do not survive a fork, and GNU's OpenMP would wait for them in the child for ever.
if hasattr(_torch, "omp_pause_resource_all"):  # It ends idle threads; they return when needed.
    os.register_at_fork(before=lambda: _torch.omp_pause_resource_all(1))
elif sys.platform != "win32":  # Older wheels of torch bring an OpenMP that cannot do that.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def threads_for(entries: int) -> int:
    """The threads to use on this much work."""
    available = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    return max(1, min(available, entries // _ENTRIES_PER_THREAD))


def on_threads(work: Callable[..., float]) -> Any:
    """For compiled code: ``(threads, arguments)`` ↦ the sum of ``work(thread, *arguments)``.

    The sum is over thread < ``threads``, of which OpenMP may grant only the first few. It is NaN
    if ``work`` raises. With one thread, OpenMP is not called.
    """

    @intrinsic
    def run(_: Any, threads: Any, arguments: Any) -> Any:
        signature = types.float64(types.int64, *arguments)
        code = numba.njit(work, **INLINE).get_compile_result(signature)

        def lower(context: Any, builder: Any, _: Any, values: Any) -> ir.Value:
            context.add_linking_libs([code.library])
            shared = cgutils.make_anonymous_struct(builder, [ir.DoubleType()(0), *values])
            address = cgutils.alloca_once_value(builder, shared)
            one = _one_thread(context, builder.module, address.type, code)
            with builder.if_else(builder.icmp_signed("==", values[0], _LONG(1))) as (alone, team):
                with alone:
                    builder.call(one, [address, _LONG(0)])
                with team:
                    _start_team(builder, one, address)
            return builder.load(cgutils.gep_inbounds(builder, address, 0, 0))

        return types.float64(types.int64, arguments), lower

    return run


_INT, _LONG, _VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()


def _one_thread(context: Any, module: ir.Module, pointer: ir.Type, code: Any) -> ir.Function:
    """``(shared, thread)``, where ``shared`` points to the sum, ``threads`` and ``arguments``."""
    function, builder = _define(module, "one_thread", pointer, _LONG)
    function.attributes.add("noinline")
    shared, thread = function.args
    total, threads, arguments = (cgutils.gep_inbounds(builder, shared, 0, k) for k in range(3))
    with builder.if_then(builder.icmp_signed("<", thread, builder.load(threads))):
        given = [thread, *cgutils.unpack_tuple(builder, builder.load(arguments))]
        status, term = context.call_internal_no_propagate(
            builder, code.fndesc, code.signature, given
        )
        term = builder.select(status.is_error, term.type(float("nan")), term)
        builder.atomic_rmw("fadd", total, term, "monotonic")
    builder.ret_void()
    return function


def _start_team(builder: Any, one: ir.Function, shared: ir.Value) -> None:
    """Call ``one`` on each of torch's threads, and wait for them.

    The team has its usual size even for small work, as GNU's OpenMP ends the threads left out.
    """
    member, inside = _define(builder.module, "member", shared.type)
    thread = _call_openmp(inside, "omp_get_thread_num", _INT)
    inside.call(one, [member.args[0], inside.sext(thread, _LONG)])
    inside.ret_void()
    _call_openmp(builder, "GOMP_parallel", _VOID, member, shared, _INT(0), _INT(0))


def _define(module: ir.Module, name: str, *arguments: ir.Type) -> tuple[ir.Function, ir.IRBuilder]:
    function = ir.Function(module, ir.FunctionType(_VOID, arguments), module.get_unique_name(name))
    function.linkage = "internal"
    return function, ir.IRBuilder(function.append_basic_block())


def _call_openmp(builder: Any, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"graphon_mv_{name}")
    return builder.call(function, values)
