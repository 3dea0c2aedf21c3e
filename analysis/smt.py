"""Conditions on indices as SMT-LIB text over the integers, with no names from the program.

Where a value appears as `x // a % b`, it is replaced by one bounded variable per mixed-radix digit: z3 answers
that in milliseconds, and may never answer the same question put with `div` and `mod`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tir.ir.dtype import INDEX
from tir.ir.expr import COMPARISONS, Apply, Const, Expr, Op, Var
from tir.ir.index import Linear, digit_of, linear, simplify
from tir.ir.visit import postorder

_SPELLING = {Op.LT: "<", Op.LE: "<=", Op.EQ: "=", Op.NE: "distinct", Op.AND: "and", Op.OR: "or", Op.NOT: "not"}
_RING = {Op.ADD: "+", Op.SUB: "-"}
_MAX_CASES = 16


def _number(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"


def _sum(terms: Sequence[tuple[str, int]], const: int = 0) -> str:
    parts = [name if c == 1 else f"(* {_number(c)} {name})" for name, c in terms]
    if const or not parts:
        parts.append(_number(const))
    return parts[0] if len(parts) == 1 else f"(+ {' '.join(parts)})"


class Scope:
    """Encodes conditions, declaring what they need. An inner scope binds `bound`, and leaves the rest to `outer`."""

    def __init__(self, conditions: Sequence[Expr], bound: Sequence[Var] = (), outer: Scope | None = None) -> None:
        self.bound, self.outer = frozenset(bound), outer
        self.counter: Iterator[int] = outer.counter if outer else itertools.count()
        self.declared: list[str] = []
        self.asserted: list[str] = []
        self.names: dict[Var, str] = {}
        self.exact = True  # False once something was replaced by any value in its range.
        self.linear = True  # False once two unknowns are multiplied.
        self._encoded: dict[Expr, str] = {}
        self._digits: dict[tuple[Expr, tuple[int, ...]], list[str]] = {}
        self._cuts: dict[Expr, list[list[int]]] = {}
        conditions = [simplify(condition) for condition in conditions]
        for node in postorder(*conditions):
            self._plan_digit(node)
        self.asserted += [self._encode(condition) for condition in conditions]

    def exists(self) -> str:
        body = f"(and true {' '.join(self.asserted)})"
        return f"(exists ({' '.join(f'({name} Int)' for name in self.declared)}) {body})" if self.declared else body

    def script(self) -> str:
        lines = [f"(declare-const {name} Int)" for name in self.declared]
        return "".join(lines + [f"(assert {fact})" for fact in self.asserted])

    def _fresh(self, lo: int, hi: int) -> str:
        name = f"x{next(self.counter)}"
        self.declared.append(name)
        self.asserted.append(f"(<= {_number(lo)} {name} {_number(hi)})")
        return name

    def _plan_digit(self, node: Expr) -> list[int] | None:
        """The chain of place values, each dividing the next, in which `node` is a run of digits."""
        base, below, radix = digit_of(node)
        if base is node or node.dtype is not INDEX:
            return None
        needed = {1, below, below * (radix or 1)}
        chains = self._cuts.setdefault(base, [])
        for chain in chains:
            merged = sorted(needed.union(chain))
            in_use = (base, tuple(chain)) in self._digits
            if merged == chain or (not in_use and all(b % a == 0 for a, b in itertools.pairwise(merged))):
                chain[:] = merged
                return chain
        chains.append(sorted(needed))
        return chains[-1]

    def _digit(self, node: Expr, chain: list[int]) -> str:
        base, below, radix = digit_of(node)
        key = (base, tuple(chain))
        if key not in self._digits:
            digits = [self._fresh(0, b // a - 1) for a, b in itertools.pairwise(chain)]
            self._digits[key] = digits = [*digits, self._fresh(base.lo // chain[-1], base.hi // chain[-1])]
            self.asserted.append(f"(= {self._encode(base)} {_sum(list(zip(digits, chain)))})")
        run = [
            (d, cut) for d, cut in zip(self._digits[key], chain) if below <= cut and (not radix or cut < below * radix)
        ]
        return _sum([(digit, cut // below) for digit, cut in run])

    def _form(self, form: Linear) -> str:
        return _sum([(self._atom(atom), c) for atom, c in form.terms.items()], form.const)

    def _encode(self, expr: Expr) -> str:
        return self._form(linear(expr)) if expr.dtype is INDEX else self._atom(expr)

    def _atom(self, expr: Expr) -> str:
        if expr not in self._encoded:
            self._encoded[expr] = self._translate(expr)
        return self._encoded[expr]

    def _translate(self, expr: Expr) -> str:
        is_bool = expr.dtype.kind == "bool"
        if isinstance(expr, Const):
            return ("false", "true")[expr.lo] if is_bool else _number(expr.lo)
        if isinstance(expr, Var):
            if self.outer and expr not in self.bound:
                return self.outer._atom(expr)
            name = self.names[expr] = self._fresh(expr.lo, expr.hi)
            return f"(= {name} 1)" if is_bool else name
        if chain := self._plan_digit(expr):
            return self._digit(expr, chain)
        if isinstance(expr, Apply) and not expr.args[-1].dtype.is_float and (text := self._operation(expr)):
            return text
        self.exact = False
        name = self._fresh(expr.lo, expr.hi)
        return f"(= {name} 1)" if is_bool else name

    def _operation(self, expr: Apply) -> str | None:
        op, dtype = expr.op, expr.dtype
        args = [self._encode(arg) for arg in expr.args]
        on_bools = expr.args[-1].dtype.kind == "bool"
        if op is Op.SELECT or op is Op.IF_THEN_ELSE:
            return f"(ite {' '.join(args)})"
        if op in _SPELLING and not (on_bools and op in COMPARISONS):
            return f"({_SPELLING[op]} {' '.join(args)})"
        if op is Op.CAST:
            if dtype.kind == "bool":
                return f"(distinct {args[0]} 0)"
            return f"(ite {args[0]} 1 0)" if on_bools else self._wrapped(args[0], expr)
        if on_bools:
            return None
        if op is Op.MUL:
            return self._wrapped(self._product(*zip(expr.args, args)), expr)
        if op in _RING:
            return self._wrapped(f"({_RING[op]} {' '.join(args)})", expr)
        if op is Op.MIN or op is Op.MAX:
            name = self._fresh(expr.lo, expr.hi)  # A name keeps nested clamps from doubling the text.
            self.asserted.append(
                f"(= {name} (ite ({'<' if op is Op.MIN else '>'} {args[0]} {args[1]}) {' '.join(args)}))"
            )
            return name
        if (op is Op.FLOORDIV or op is Op.FLOORMOD) and expr.args[1].lo > 0:
            return self._division(expr, *args)[op is Op.FLOORMOD]
        return None

    def _division(self, expr: Expr, dividend: str, divisor: str) -> list[str]:
        a, b = expr.args
        key = (Apply(Op.FLOORDIV, (a, b), a.dtype), ())
        if key not in self._digits:
            q, r = self._digits[key] = [self._fresh(key[0].lo, key[0].hi), self._fresh(0, b.hi - 1)]
            multiple = self._product((key[0], q), (b, divisor))
            self.asserted += [f"(= {dividend} (+ {multiple} {r}))", f"(< {r} {divisor})"]
        return self._digits[key]

    def _product(self, *factors: tuple[Expr, str]) -> str:
        """A factor with few values is taken case by case, which keeps the question linear."""
        (few, name), (_, other) = sorted(factors, key=lambda factor: factor[0].hi - factor[0].lo)
        if few.hi - few.lo >= _MAX_CASES:
            self.linear = False
            return f"(* {name} {other})"
        text = f"(* {_number(few.hi)} v)"
        for value in range(few.lo, few.hi):
            text = f"(ite (= u {_number(value)}) (* {_number(value)} v) {text})"
        return f"(let ((u {name}) (v {other})) {text})"

    def _wrapped(self, value: str, expr: Expr) -> str:
        dtype = expr.dtype
        if dtype is INDEX or (expr.lo, expr.hi) != (dtype.lo, dtype.hi):
            return value
        return f"(+ (mod (- {value} {_number(dtype.lo)}) {1 << dtype.bits}) {_number(dtype.lo)})"
