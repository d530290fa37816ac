"""numba's compiler, with less work for LLVM, since every new user waits for it."""

from functools import cache
from typing import Any

import llvmlite.binding
from numba.core import codegen, compiler


class Compiler(compiler.Compiler):
    """For a function that Python or a Hook calls."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Optimised(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


@cache
def as_callee(method: Any, args: tuple[Any, ...]) -> Any:
    """A method for other compiled code to take in. It is optimised there, and not here as well."""
    flags, target = compiler.Flags(), method.targetctx
    method.targetdescr.options.parse_as_flags(flags, method.targetoptions)
    flags.no_compile = flags.no_cpython_wrapper = True
    library = _Unoptimised(target.codegen(), method.__qualname__)
    return compiler.compile_extra(method.typingctx, target, method.py_func, args, None, flags, {}, library)


class _Optimised(codegen.JITCodeLibrary):
    """Loops are vectorised, but not unrolled. They are short, so unrolling would only slow the compiler."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":  # a callee, which LLVM may then reshape for its callers
                # An "internal" one keeps its name, and the JIT would bind other libraries' calls to the reshaped code.
                function.linkage = "private"
        tuning = llvmlite.binding.PipelineTuningOptions(speed_level=3)
        tuning.loop_vectorization, tuning.slp_vectorization = True, False
        tuning.loop_unrolling = tuning.loop_interleaving = False
        passes = llvmlite.binding.create_pass_builder(self._codegen._tm, tuning)
        passes.getModulePassManager().run(self._final_module, passes)


class _Unoptimised(codegen.JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
