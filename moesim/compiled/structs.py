"""Objects that Python and compiled code share, and how numba reads their fields and calls their methods.

numba's own classes do not serve here. A `jitclass` is compiled again in every process, and a `structref` counts a
reference at each use of an array, which takes longer than a layer's turn does. A `Struct` is a bare pointer to a C
structure whose memory Python owns. So compiled methods allocate nothing, and an index is not checked.
"""

import inspect
from functools import partial, reduce
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Self, get_args, get_origin

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, Signature, infer_getattr
from numba.extending import NativeValue, lower_builtin, models, register_model, unbox
from numba.extending import lower_getattr_generic as lower_getattr
from numba.extending import lower_setattr_generic as lower_setattr

from moesim.compiled.compiler import as_callee

# A field that is an array names its element type and its number of axes.
Floats = Annotated[np.ndarray, np.float64, 1]
Floats2 = Annotated[np.ndarray, np.float64, 2]
Floats3 = Annotated[np.ndarray, np.float64, 3]
Singles = Annotated[np.ndarray, np.float32, 1]
Singles2 = Annotated[np.ndarray, np.float32, 2]
Singles3 = Annotated[np.ndarray, np.float32, 3]
Ints = Annotated[np.ndarray, np.int64, 1]
Ints2 = Annotated[np.ndarray, np.int64, 2]
Bytes = Annotated[np.ndarray, np.uint8, 1]
Ids = Annotated[np.ndarray, np.int16, 3]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_WORD = 8  # every field takes whole words: an array takes its address and then its shape


class Struct:
    """Its annotated attributes are visible to its `compiled` methods, and to any others that it is passed to.

    A field is an int, float or bool, an array as above, a Struct, or a list of one kind of Struct. One that is not set
    is zero or empty. An array of the right type is shared, not copied; a list is fixed when it is assigned. Any other
    attribute is Python's alone.
    """

    _fields: ClassVar[dict[str, tuple[int, Any]]] = {}  # each one's first word and numba type
    _words: ClassVar[int] = 0
    _numba_type_: ClassVar[Any]
    _address: int
    _memory: np.ndarray
    _views: tuple[memoryview, ...]  # of it as ints, floats and bools

    def __init_subclass__(cls) -> None:
        cls._fields, inherited = dict(cls._fields), cls._words
        for name, hint in inspect.get_annotations(cls).items():
            if kind := _numba_type(hint):
                cls._fields[name] = (cls._words, kind)
                setattr(cls, name, _scalar(cls._words, hint) if hint in _SCALARS else _Pointer(name, cls._words, kind))
                cls._words += 1 + getattr(kind, "ndim", 0)
        methods = [name for name, method in vars(cls).items() if numba.extending.is_jitted(method)]
        for name in methods:
            lower_builtin((_StructType, name), _StructType, types.VarArg(types.Any))(partial(_call_method, name))
        if cls._words > inherited or methods:  # else its parent's code serves it too
            cls._numba_type_ = _StructType(cls)

    def __new__(cls, *_: Any, **__: Any) -> Any:
        self = super().__new__(cls)
        memory = np.zeros(cls._words + 1, np.int64)
        self._address, self._memory = memory.ctypes.data, memory
        self._views = (memory.data, memory.view(float).data, memory.view(bool)[::_WORD].data)
        return self

    def __init__(self, **fields: Any) -> None:
        self.assign(**fields)

    def assign(self, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(self, name, value)

    def copy(self, *arrays: str) -> Self:
        """A twin that has its own scalars and its own copies of `arrays`, and shares all else."""
        twin = self.__new__(type(self))
        twin._memory[:] = self._memory
        vars(twin).update(vars(self) | vars(twin))
        twin.assign(**{name: getattr(self, name).copy() for name in arrays})
        return twin

    def __reduce__(self) -> Any:
        raise TypeError(f"A {type(self).__name__} holds addresses, so it cannot be copied or pickled.")


def _scalar(word: int, hint: type) -> property:
    view = (int, float, bool).index(hint)

    def write(self: Any, value: Any) -> None:
        self._views[view][word] = hint(value)

    return property(lambda self: self._views[view][word], write)


class _Pointer:
    """Python reads the object itself, since this has no `__get__`. Compiled code reads its address."""

    def __init__(self, name: str, word: int, kind: Any) -> None:
        self.name, self.word, self.kind = name, word, kind

    def __set__(self, owner: Any, value: Any) -> None:
        kind, kept = self.kind, vars(owner)
        if isinstance(kind, _StructType):
            if not isinstance(value, kind.struct):
                raise TypeError(f"{self.name} must be a {kind.struct.__name__}.")
            kept[self.name], owner._memory[self.word] = value, value._address
            return
        if isinstance(kind.dtype, _StructType):
            array = kept[f"_{self.name}_addresses"] = np.array([each._address for each in value], np.int64)
            kept[self.name] = list(value)
        else:
            array = kept[self.name] = np.ascontiguousarray(value, kind.dtype.name)
        if array.ndim != kind.ndim:
            raise TypeError(f"{self.name} must have {kind.ndim} axes, not {array.ndim}.")
        owner._memory[self.word : self.word + 1 + kind.ndim] = array.__array_interface__["data"][0], *array.shape


def _numba_type(hint: Any) -> Any:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return types.Array(numba.from_dtype(np.dtype(parts[1])), parts[2], "C")
    if origin is list and isinstance(each := _numba_type(parts[0]), _StructType):
        return types.Array(each, 1, "C")
    return _SCALARS[hint] if hint in _SCALARS else getattr(hint, "_numba_type_", None)


class _StructType(types.Type):
    structs: ClassVar[dict[str, type[Struct]]] = {}  # by name, which is all that numba's cache keeps

    def __init__(self, struct: type[Struct]) -> None:
        super().__init__(f"{struct.__module__}.{struct.__qualname__}")
        self.structs[self.name] = struct

    @property
    def struct(self) -> type[Struct]:
        return self.structs[self.name]


register_model(_StructType)(models.OpaqueModel)


@unbox(_StructType)
def _unbox(kind: Any, value: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(value, "_address")
    pointer = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, kind: Any, name: str) -> Any:
        if name in kind.struct._fields:
            return kind.struct._fields[name][1]
        method = getattr(kind.struct, name)

        class Method(AbstractTemplate):
            key = (_StructType, name)

            def generic(self, args: Any, keywords: Any) -> Any:
                args = tuple(map(types.unliteral, args))
                return Signature(as_callee(method, (kind, *args)).signature.return_type, args, kind)

        return types.BoundFunction(Method, kind)


def _call_method(name: str, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    callee = as_callee(getattr(signature.args[0].struct, name), signature.args)
    context.add_linking_libs([callee.library])
    return context.call_internal(builder, callee.fndesc, callee.signature, args)


def _place(context: Any, builder: Any, struct: Any, word: int, kind: Any) -> Any:
    offset = context.get_constant(types.intp, word * _WORD)
    return builder.bitcast(builder.gep(struct, [offset]), context.get_data_type(kind).as_pointer())


@lower_getattr(_StructType)
def _read(context: Any, builder: Any, owner: Any, struct: Any, name: str) -> Any:
    word, kind = owner.struct._fields[name]
    if not isinstance(kind, types.Array):
        return context.unpack_value(builder, kind, _place(context, builder, struct, word, kind))
    data = builder.load(_place(context, builder, struct, word, types.CPointer(kind.dtype)))
    shape = [builder.load(_place(context, builder, struct, word + 1 + axis, types.intp)) for axis in range(kind.ndim)]
    itemsize = context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [*accumulate(shape[:0:-1], builder.mul, initial=itemsize)][::-1]
    fields = {"data": data, "itemsize": itemsize, "nitems": reduce(partial(builder.mul, flags=["nsw"]), shape)}
    fields |= {"shape": cgutils.pack_array(builder, shape), "strides": cgutils.pack_array(builder, strides)}
    # `populate_array` would do this through memory, in several times as many instructions for LLVM to remove.
    array, model = context.get_constant_null(kind), context.data_model_manager[kind]
    for field, value in fields.items():
        array = model.set(builder, array, value, field)
    return array


@lower_setattr(_StructType)
def _write(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    word, kind = signature.args[0].struct._fields[name]
    value = context.cast(builder, args[1], signature.args[1], kind)
    context.pack_value(builder, kind, value, _place(context, builder, args[0], word, kind))
