"""Calls from compiled code to a method that is chosen at run time, whether that is compiled or in Python."""

import ctypes
from typing import Any, ClassVar

import llvmlite.binding
import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from moesim.compiled.functions import compiled, is_busy
from moesim.compiled.structs import Struct


class Hook(Struct):
    """A method that compiled code calls without knowing it, so that neither is compiled again for the other.

    The method is compiled, and may take one Struct of the kind `takes`; or it is any Python function, which takes
    nothing. Both return an int or None. What a Python function raises is raised where Python called compiled code.
    A Hook of None is not `given`, and must not be called.

    A Struct also calls its own methods through Hooks, so that a run compiles only the features that it uses. A method
    that another process is compiling is left until its first call, so workers that start together share the work.
    """

    given: bool
    _code: int
    _self: int
    _answer: int
    _answered: bool

    def __init__(self, method: Any = None, takes: type[Struct] | None = None) -> None:
        self.method, self.given = method, method is not None
        self._self, self._in_python = id(self), method
        if numba.extending.is_jitted(getattr(method, "__func__", None)):
            self._function = method.__func__
            self._arguments = tuple(each._numba_type_ for each in (method.__self__, takes) if each is not None)
            if self._arguments in self._function.overloads or not is_busy(self._function):
                self._link()
            else:
                self._in_python = self._link

    def _link(self) -> None:
        if self._arguments not in self._function.overloads:
            self._function.compile(self._arguments)
        made = self._function.overloads[self._arguments]
        self._code = made.library.get_pointer_to_function(made.fndesc.mangled_name)
        self._self = self.method.__self__._address

    @compiled
    def call(self, argument: Struct) -> int:
        if not self._code:
            self._answered = False
            _call_python(self._self)
            if not self._answered:
                raise _Relayed
        return _call_compiled(self._code, self._self, argument) if self._code else self._answer

    @compiled
    def run(self) -> int:
        return self.call(self)


class _Relayed(Exception):
    """Compiled code can raise only a class. Making this one gives the exception that a Hook's function raised."""

    pending: ClassVar[list[BaseException]] = []

    def __new__(cls) -> Any:
        raise cls.pending.pop() if cls.pending else KeyboardInterrupt


@ctypes.CFUNCTYPE(None, ctypes.py_object)
def _answer(hook: Hook) -> None:
    try:
        hook._answer, hook._answered = hook._in_python() or 0, True
    except BaseException as error:
        _Relayed.pending.append(error)


llvmlite.binding.add_symbol("moesim_answer", ctypes.cast(_answer, ctypes.c_void_p).value)
_call_python = types.ExternalFunction("moesim_answer", types.void(types.intp))


@intrinsic
def _call_compiled(typing: Any, code: Any, owner: Any, argument: Any) -> Any:
    """In numba's own convention, which passes exceptions on. None comes back as zero."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kinds = (types.voidptr, argument)
        function = builder.inttoptr(args[0], context.call_conv.get_function_type(types.int64, kinds).as_pointer())
        values = (builder.inttoptr(args[1], cgutils.voidptr_t), args[2])
        status, answer = context.call_conv.call_function(builder, function, types.int64, kinds, values)
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return answer

    return types.int64(code, owner, argument), lower
