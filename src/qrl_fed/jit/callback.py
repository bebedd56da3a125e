"""Calls from compiled code to a Python function.

An exception in the Python function, including KeyboardInterrupt, propagates out of the compiled call.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable


def make_callback(function: Callable[..., None]) -> np.ndarray:
    """Return an array of shape (1,) that contains the address of `function` and keeps a reference to it.

    The address is passed as data, so the same machine code works for every function.
    """
    return np.frombuffer(memoryview(ctypes.py_object(function)), np.intp)


def invoke_callback(address: np.ndarray, arguments: tuple[int, ...]) -> None:
    """Call the function at `address`, which comes from `make_callback`, with integer `arguments`."""
    ctypes.cast(int(address[0]), ctypes.py_object).value(*map(int, arguments))


type_callable(invoke_callback)(lambda _: lambda address, arguments: types.void)


@lower_builtin(invoke_callback, types.Array, types.BaseTuple)
def _lower_invoke_callback(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Call through Python's C API, because a ctypes callback would print an exception and then ignore it."""
    python_api = context.get_python_api(builder)
    address = context.make_array(signature.args[0])(context, builder, args[0])
    gil_state = python_api.gil_ensure()
    arguments = [
        python_api.long_from_ssize_t(context.cast(builder, value, value_type, types.intp))
        for value, value_type in zip(cgutils.unpack_tuple(builder, args[1]), signature.args[1], strict=True)
    ]
    function = builder.inttoptr(builder.load(address.data), python_api.pyobj)
    result = python_api.call_function_objargs(function, arguments)
    for argument in arguments:
        python_api.decref(argument)
    python_api.decref(result)  # does nothing if `result` is NULL
    python_api.gil_release(gil_state)
    with builder.if_then(cgutils.is_null(builder, result), likely=False):
        context.call_conv.return_exc(builder)
    return context.get_dummy_value()
