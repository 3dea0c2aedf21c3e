"""A program as a C source file and its header."""

from __future__ import annotations

import re
from dataclasses import dataclass

# These modules register the helpers.
from tir.codegen.c import float_helpers, integer_helpers, lane_helpers, math_helpers  # noqa: F401
from tir.codegen.c.expressions import ExpressionWriter
from tir.codegen.c.helpers import definitions
from tir.codegen.c.names import Names, safe_function_name
from tir.codegen.c.statements import FIRST_CHECK_STATUS, StatementWriter
from tir.codegen.c.storage import ALIGNMENT, StoragePlan, magnitude
from tir.codegen.c.syntax import Binds, Code, c_type, listed
from tir.codegen.compiler import flags_for
from tir.codegen.lower import lower
from tir.codegen.program import Program, function_of, trailing_sizes
from tir.codegen.target import Target
from tir.ir.errors import BuildError
from tir.ir.expr import Buffer, Expr, Var
from tir.ir.stmt import Func, Scalar
from tir.ir.visit import stored_buffers

BAD_SIZE, NO_MEMORY = range(1, FIRST_CHECK_STATUS)

_ALLOWED_WARNINGS = """\
/* A program may leave a value unused, or compare a byte with 256. Its accesses are proved to be in bounds, and
 * no unwritten value reaches an output. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Warray-bounds"
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
/* These would spill a tile's registers, and make slow string moves of short loops. */
#pragma GCC optimize("no-predictive-commoning", "no-tree-loop-distribute-patterns")
#endif"""


@dataclass(frozen=True)
class CSource:
    """Either file compiles without the other."""

    name: str
    source: str
    header: str
    flags: tuple[str, ...]  # To compile with. Link with the same, and -lm.
    failures: dict[int, str]  # What each status but 0 means.
    size_positions: tuple[int, ...]  # Which of the entry's arguments the workspace function takes.
    needs_workspace: bool

    def __str__(self) -> str:
        return self.source


def emit_c(program: Program, name: str | None = None, target: Target | None = None, fma: bool = True) -> CSource:
    """Standalone C. The entry is called `name`, by default after the function."""
    function_of(program)
    target = target or Target.host()
    return emit_lowered(lower(program, target), name, target, fma)


def emit_lowered(func: Func, name: str | None, target: Target, fma: bool = True) -> CSource:
    if name not in (None, "main") and name != safe_function_name(name):
        raise BuildError(f"{name!r} cannot name a function in C and C++; try {safe_function_name(name)!r}")
    return _Kernel(func, safe_function_name(name or func.name), target, fma).files()


class _Kernel:
    def __init__(self, func: Func, name: str, target: Target, fma: bool) -> None:
        self._func, self._name, self._target = func, name, target
        self._expressions, self._plan = ExpressionWriter(), StoragePlan(func.root.body)
        names = Names(name, f"{name}_workspace")
        self._parameters = {param: names.fresh(param.name) for param in (*func.params, *trailing_sizes(func))}
        for param, text in self._parameters.items():
            if isinstance(param, Buffer):
                self._expressions.arrays[param] = text
            else:
                var = _variable(param)
                widened = "(int64_t)" * (c_type(var.dtype) != c_type(param.dtype))
                self._expressions.bind(var, Code(widened + text, var.dtype, Binds.PREFIX if widened else Binds.POSTFIX))
        needed = {*func.sizes, *self._plan.shared_bytes.vars, *self._plan.thread_bytes.vars}
        self._sizes = [
            param for param in self._parameters if not isinstance(param, Buffer) and _variable(param) in needed
        ]
        self._body = StatementWriter(self._expressions, names, self._plan)
        self._body.body(func.root.body)
        self._flags = flags_for(target, fma, self._body.is_parallel)

    def files(self) -> CSource:
        positions = tuple(position for position, param in enumerate(self._parameters) if param in self._sizes)
        uses_workspace = bool(self._plan.offsets)
        return CSource(
            self._name, self._source(), self._header(), self._flags, self._failures(), positions, uses_workspace
        )

    def _failures(self) -> dict[int, str]:
        failures = {BAD_SIZE: "a size is below 1, or too large"} if self._func.sizes else {}
        failures |= {NO_MEMORY: "the workspace could not be allocated"} if self._plan.offsets else {}
        return failures | {status: message for message, status in self._body.checks.items()}

    def _declaration(self, param: Buffer | Scalar | Var, qualifier: str = "") -> str:
        if not isinstance(param, Buffer):
            return f"{c_type(param.dtype)} {self._parameters[param]}"
        const = "const " * (param not in stored_buffers(self._func.root))
        return f"{const}{c_type(param.dtype)} *{qualifier}{self._parameters[param]}"

    def _signature(self, qualifier: str = "") -> str:
        declarations = [self._declaration(param, qualifier) for param in self._parameters]
        return f"int {self._name}({listed([*declarations, 'void *workspace'])})"

    def _workspace_signature(self) -> str:
        return f"size_t {self._name}_workspace({listed(map(self._declaration, self._sizes)) or 'void'})"

    def _text(self, value: Expr) -> str:
        return self._expressions.code(value).text

    def _bad_size(self) -> str:
        return " || ".join(f"{self._text(n)} < {n.lo} || {self._text(n)} > {n.hi}" for n in self._func.sizes)

    def _workspace_function(self) -> list[str]:
        shared, own = self._plan.shared_bytes, self._plan.thread_bytes
        if not self._plan.offsets:
            return [f"{self._workspace_signature()} {{ return 0; }}"]
        lines = [f"  if ({self._bad_size()}) return 0;"] if self._func.sizes else []
        if (shared + own).hi > 1 << 50:
            estimate = self._text(magnitude((shared + own).expr))
            lines.append(f"  if ({estimate} > 0x1p50) return SIZE_MAX / 2; /* More than any machine has. */")
        total = self._text((shared + (ALIGNMENT - 1)).expr)
        if own.hi:
            total += f" + (int64_t)omp_get_max_threads() * {self._expressions.code(own.expr).at(Binds.PREFIX)}"
        return [f"{self._workspace_signature()} {{", *lines, f"  return (size_t)({total});", "}"]

    def _entry(self) -> list[str]:
        lines = [f"  if ({self._bad_size()}) return {BAD_SIZE};"] if self._func.sizes else []
        if self._plan.offsets:
            sizes = listed(self._parameters[param] for param in self._sizes)
            lines += [
                "  if (!workspace) {",
                f"    if (!(workspace = __builtin_malloc({self._name}_workspace({sizes})))) return {NO_MEMORY};",
                f"    int status = {self._name}({listed([*self._parameters.values(), 'workspace'])});",
                "    __builtin_free(workspace);",
                "    return status;",
                "  }",
                f"  char *memory = (char *)workspace + (-(uintptr_t)workspace & {ALIGNMENT - 1});",
            ]
        if self._body.is_parallel and self._body.checks:
            lines.append("  int status = 0;")
        return [f"{self._signature('restrict ')} {{", *lines, *self._body.lines, "  return 0;", "}"]

    def _source(self) -> str:
        functions = ["\n".join(self._workspace_function()), "\n".join(self._entry())]
        helpers = definitions("\n".join(functions), self._target)
        preamble = [f"/* Generated by tir for {self._target.name}. Compile with {' '.join(self._flags)} */"]
        preamble += ["#include <stdbool.h>", "#include <stddef.h>", "#include <stdint.h>", ""]
        if self._plan.thread_bytes.hi:  # clang's <omp.h> brings the names of <stdlib.h> with it.
            preamble += ["int omp_get_max_threads(void);", "int omp_get_thread_num(void);", ""]
        preamble.append(_ALLOWED_WARNINGS)
        if any("TIR_INLINE" in helper for helper in helpers):
            preamble.append("#define TIR_INLINE static inline __attribute__((always_inline, unused))")
        return "\n\n".join(["\n".join(preamble).rstrip(), *helpers, *functions]) + "\n"

    def _header(self) -> str:
        guard = f"TIR_{self._name}_H"
        arrays = [
            f" *   {self._parameters[buffer]}: {buffer.dtype}{''.join(f'[{self._text(dim)}]' for dim in buffer.dims)}"
            + ", written" * (buffer in stored_buffers(self._func.root))
            for buffer in self._func.buffers
        ]
        failures = self._failures()
        lines = [
            f"/* Generated by tir for {self._target.name}.",
            f" * Compile and link the source with: {' '.join(self._flags)} -lm */",
            f"#ifndef {guard}",
            f"#define {guard}",
            "",
            "#include <stdbool.h>",
            "#include <stddef.h>",
            "#include <stdint.h>",
            "",
            *("#ifdef __cplusplus", 'extern "C" {', "#endif", ""),
            "/* The bytes of workspace that one call needs"
            + ", at OpenMP's present number of threads" * bool(self._plan.thread_bytes.hi)
            + ". */",
            f"{self._workspace_signature()};",
            "",
            "/* Arrays are dense and row-major, and one that is written overlaps no other.",
            *arrays,
            " * A workspace serves one call at a time. Given NULL, the kernel allocates and frees its own.",
            " * Returns 0" + (" on success, or:" if failures else "."),
            *(f" *   {status}: {_in_comment(message)}" for status, message in failures.items()),
            " */",
            f"{self._signature()};",
            *("", "#ifdef __cplusplus", "}", "#endif", "", "#endif"),
        ]
        return "\n".join(lines) + "\n"


def _variable(param: Scalar | Var) -> Var:
    return param.var if isinstance(param, Scalar) else param


def _in_comment(text: str) -> str:
    """Without what would end a comment, start another, or continue a line."""
    return re.sub(r"[^ -~]|\\|(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)
