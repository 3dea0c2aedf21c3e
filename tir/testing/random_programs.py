"""Small random programs that are valid by construction, written as TVMScript.

Everything is drawn from a `random.Random`, simplest choice first, so that hypothesis can shrink the draws.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from tir.analysis.verifier import verify_program
from tir.ir.errors import ProgramError
from tir.ir.stmt import Func
from tir.script.parser import parse
from tir.testing.random_values import ValueWriter, chance

KINDS = ("pointwise", "stencil", "reduction", "pipeline", "in_place", "guarded", "symbolic", "typed", "nested")
DTYPES = ("int32", "float32", "int64", "float64", "uint8", "int8", "uint16", "int16", "uint32", "uint64", "float16")
_MAX_POINTS = 400  # Of one stage, so that the interpreter stays quick.


@dataclass(frozen=True)
class _Extent:
    """A constant, or a symbolic size plus a constant."""

    const: int
    size: str = ""

    def plus(self, more: int) -> _Extent:
        return _Extent(self.const + more, self.size)

    def room_for(self, other: _Extent) -> int:
        """How much larger it surely is than `other`; negative if it may be smaller."""
        if other.size in (self.size, ""):
            return self.const - other.const + int(self.size != other.size)
        return -1

    def __str__(self) -> str:
        return f"{self.size} + {self.const}" if self.size and self.const else self.size or str(self.const)


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[_Extent, ...]
    dtype: str

    @property
    def declaration(self) -> str:
        return f'({"".join(f"{extent}, " for extent in self.shape).strip()}), "{self.dtype}"'


_Axes = dict[str, _Extent]


def random_program(rng: Random, kinds: Sequence[str] = KINDS, dtypes: Sequence[str] = DTYPES) -> Func:
    """A program of one of `kinds`, over `dtypes`."""
    kind = rng.choice(kinds)
    if kind not in KINDS:
        raise ProgramError(f"unknown kind of program {kind!r}: use one of {', '.join(KINDS)}")
    writer = _Writer(rng, kind, dtypes)
    func = parse(writer.text(share_loops=kind == "nested"))
    if kind == "nested":
        # A stage may read ahead of one that shares its loop.
        with suppress(ProgramError):
            if not verify_program(func).zeroed:
                return func
        return parse(writer.text(share_loops=False))
    return func


class _Writer:
    def __init__(self, rng: Random, kind: str, dtypes: Sequence[str]) -> None:
        self.rng, self.kind = rng, kind
        mixed = kind in ("pipeline", "symbolic", "nested", "guarded", "in_place")
        self.reduces = kind == "reduction" or (mixed and chance(rng, 0.5))
        self.shifts = kind not in ("pointwise", "typed")
        # Narrow floats round too coarsely to compare once terms are regrouped.
        usable = [dtype for dtype in dtypes if not (self.reduces and dtype == "float16")] or ["float32"]
        self.dtypes = usable if kind == "typed" else [rng.choice(usable[:2] if chance(rng, 0.6) else usable)]
        self.values = ValueWriter(rng, smooth=self.reduces, rich=kind == "typed")
        self.params: list[_Tensor] = []
        self.temporaries: list[_Tensor] = []
        self.readable: list[_Tensor] = []
        self.stages: list[tuple[list[str], list[str]]] = []  # (loop headers, body)
        shape = self._first_shape()
        self._input(shape)
        count = {"pointwise": 3, "stencil": 3, "reduction": 2, "typed": 2}.get(kind, 5)
        count = rng.randint(2 if kind in ("pipeline", "nested") else 1, count)
        for number in range(count):
            self._stage(number, last=number == count - 1)
        self.repeats = rng.randint(1, 2) if kind == "nested" else 1

    def _first_shape(self) -> tuple[_Extent, ...]:
        rng = self.rng
        rank = rng.choice([1, 2, 2, 2, 3])
        shape = [_Extent(rng.randint(1, (70, 9, 5)[rank - 1])) for _ in range(rank)]
        if rank == 2 and chance(rng, 0.3):  # Rows of more than one vector.
            shape = [_Extent(rng.randint(1, 5)), _Extent(rng.randint(15, 40))]
        for size in "nm"[: rng.randint(1, 2)] if self.kind == "symbolic" else "":
            shape[rng.randrange(rank)] = _Extent(rng.randint(0, 3), size)
        return tuple(shape)

    def _input(self, shape: tuple[_Extent, ...]) -> _Tensor:
        tensor = _Tensor(f"A{len(self.params) or ''}", shape, self.rng.choice(self.dtypes))
        self.params.append(tensor)
        self.readable.append(tensor)
        return tensor

    def _axes(self, source: _Tensor) -> tuple[_Axes, _Axes]:
        """Spatial and reduce axes that suit `source`."""
        rng, extents = self.rng, list(source.shape) or [_Extent(3)]
        if self.shifts:
            extents = [self._resized(extent) for extent in extents]
            if chance(rng, 0.15):
                extents.reverse()
        reduce: list[_Extent] = []
        if self.reduces and (self.kind == "reduction" or chance(rng, 0.4)):
            if chance(rng, 0.6):
                reduce.append(extents.pop(-1 - rng.randrange(len(extents))))
                extents += [_Extent(rng.randint(1, 20))] * (len(extents) < 2 and chance(rng, 0.5))
            reduce += [_Extent(rng.randint(1, 3))] * (not reduce or chance(rng, 0.3))
        while _points(extents + reduce) > _MAX_POINTS:
            (extents if _points(extents) >= _points(reduce) else reduce).pop(0)
        return dict(zip("ijkl", extents)), dict(zip("rs", reduce))

    def _resized(self, extent: _Extent) -> _Extent:
        least = 0 if extent.size else 1
        change = self.rng.choice([0, -2, -1, 0, -2, 2, -(extent.const // 2), -3])
        return extent.plus(change) if extent.const + change >= least else extent

    def _index(self, dim: _Extent, axes: _Axes, first: str | None, guards: list[str] | None) -> str:
        """An index in [0, dim). With `guards`, it may instead add the condition under which it is."""
        rng = self.rng
        if not axes:
            return "0"
        name = first if first and not (self.shifts and chance(rng, 0.1)) else rng.choice(list(axes))
        v, extent = f"v{name}", axes[name]
        room = dim.room_for(extent)
        plain = [v] if room >= 0 else []
        if not self.shifts and plain:
            return v
        if room > 0:
            plain += [f"{v} + {rng.randint(1, room)}"] * 2
            plain += [f"{v} + v{o}" for o, e in axes.items() if o != name and not e.size and e.const <= room + 1] * 2
        if not extent.size and dim.room_for(_Extent(2 * extent.const - 1)) >= 0:
            plain.append(f"{v} * 2")
        if plain and not chance(rng, 0.2):
            return rng.choice(plain)
        last, shift = f"{dim} - 1", rng.randint(1, 2)
        unusual = ["0", f"T.max(T.min({v} - {shift}, {last}), 0)", f"T.min({v} + {shift}, {last})"]
        unusual += [f"{last} - {v}", f"{v} // 2"] * (room >= 0) + [f"({v} + {shift}) % ({dim})"]
        if self.kind == "guarded" and not dim.size:
            unusual.append(f'T.Cast("int32", {self._any_element(axes, self.params[0])}) % {dim}')
        if guards is not None and chance(rng, 0.4):
            guards += [f"{shift} <= {v}", f"{v} < {dim.plus(shift)}"]
            return f"{v} - {shift}"
        return rng.choice(unusual)

    def _load(self, axes: _Axes, tensor: _Tensor, guards: list[str] | None) -> str:
        unused = list(axes)
        indices = []
        for dim in tensor.shape:
            fitting = sorted(unused, key=lambda name: not 0 <= dim.room_for(axes[name]) <= 3)
            indices.append(self._index(dim, axes, fitting[0] if fitting else None, guards))
            unused = [name for name in unused if name not in fitting[:1]]
        return f"{tensor.name}[{', '.join(indices) or '()'}]"

    def _any_element(self, axes: _Axes, tensor: _Tensor) -> str:
        return f"{tensor.name}[{', '.join(f'v{self.rng.choice(list(axes))} % ({dim})' for dim in tensor.shape)}]"

    def _operand(self, axes: _Axes, tensor: _Tensor, dtype: str) -> str:
        guards: list[str] = []
        text = self._load(axes, tensor, guards)
        if guards:
            text = f"T.if_then_else({' and '.join(guards)}, {text}, T.{tensor.dtype}({self.rng.randint(0, 1)}))"
        return text if tensor.dtype == dtype else f'T.Cast("{dtype}", {text})'

    def _value(self, axes: _Axes, source: _Tensor, dtype: str, also: Sequence[_Tensor] = ()) -> str:
        rng, tensors = self.rng, [source, *also]
        for _ in range(rng.randint(int(self.kind == "stencil"), 2)):
            choice = rng.randint(0, 3)
            if choice == 3 and len(self.params) < 4 and axes:
                tensors.append(self._input(tuple(e for e in axes.values() if not chance(rng, 0.3))))
            else:
                tensors.append(rng.choice(self.readable) if choice == 2 else source)
        return self.values.combine([self._operand(axes, tensor, dtype) for tensor in tensors], dtype, list(axes))

    def _stage(self, number: int, last: bool) -> None:
        rng = self.rng
        source = self.readable[-1] if not chance(rng, 0.2) else rng.choice(self.readable)
        spatial, reduce = self._axes(source)
        axes, name = spatial | reduce, f"B{number or ''}"
        overwrites = self.kind == "in_place" or (self.kind in ("nested", "guarded") and chance(rng, 0.3))
        if overwrites and (last or chance(rng, 0.5)):
            out = rng.choice(self.params if last else self.readable[::-1])
            target = self._load(spatial, out, None)
            value = self._value(axes, source, out.dtype, [out] * chance(rng, 0.6))
            partial = True
        else:
            out = _Tensor(name, tuple(spatial.values()), rng.choice(self.dtypes))
            target = f"{name}[{', '.join(f'v{axis}' for axis in spatial) or '()'}]"
            value = self._value(axes, source, out.dtype)
            partial = last or chance(rng, 0.1)
            (self.params if partial else self.temporaries).append(out)
        body = self._reduction(target, value, out, reduce, partial) if reduce else [f"{target} = {value}"]
        self.readable.append(out)
        self._add_block(name, spatial, reduce, body, may_skip=partial and self.kind == "guarded")

    def _reduction(self, target: str, value: str, out: _Tensor, reduce: _Axes, has_value: bool) -> list[str]:
        rng, dtype = self.rng, out.dtype
        updates = ["{a} + ({x})", "T.max({a}, {x})", "T.min({x}, {a})", "{a} - ({x})", "({x}) - {a}"]
        if "int" in dtype:
            updates += ["{a} ^ ({x})", "{a} * ({x})", f"{{a}} * T.{dtype}(3) + ({{x}})", "argmax"]
        update = updates[0] if not chance(rng, 0.6) else rng.choice(updates)
        init = [f"    {target} = T.{dtype}({rng.choice([0, 0, 1, 5])})"]
        if update != "argmax" or has_value:
            body = [f"{target} = {update.replace('argmax', updates[1]).format(a=target, x=value)}"]
            return body if has_value and chance(rng, 0.3) else ["with T.init():", *init, *body]
        place = _Tensor(f"{out.name}_at", out.shape, "int32")
        self.params.append(place)
        at, position = place.name + target[len(out.name) :], f"v{next(iter(reduce))}"
        keep = rng.choice([f"{target} >= {value}", f"{target} > {value} or {target} == {value} and {at} < {position}"])
        keep = keep.replace(value, f"({value})")
        lets = [f"at: T.int32 = T.Select({keep}, {at}, {position})", f"top: T.{dtype} = T.max({target}, {value})"]
        return ["with T.init():", f"    {at} = -1", *init, *lets, f"{at} = at", f"{target} = top"]

    def _add_block(self, name: str, spatial: _Axes, reduce: _Axes, body: list[str], may_skip: bool) -> None:
        rng, axes = self.rng, spatial | reduce
        order = list(axes)
        if self.shifts and chance(rng, 0.15):
            rng.shuffle(order)
        start = {axis: rng.randint(0, 2) if self.kind == "guarded" and chance(rng, 0.3) else 0 for axis in axes}
        loops = [f"for {a} in range({f'{start[a]}, ' * bool(start[a])}{axes[a].plus(start[a])}):" for a in order]
        if not axes:
            head = []
        elif any(start.values()):
            kinds = {axis: "reduce" if axis in reduce else "spatial" for axis in axes}
            head = [f"v{a} = T.axis.{kinds[a]}({axes[a]}, {a} - {start[a]})" for a in axes]
        else:
            letters = "S" * len(spatial) + "R" * len(reduce)
            head = [f'{", ".join(f"v{axis}" for axis in axes)} = T.axis.remap("{letters}", [{", ".join(axes)}])']
        if may_skip and axes:
            a, b = rng.choice(order), rng.choice(order)
            condition = rng.choice([f"{a} < {rng.randint(1, 5)}", f"{a} % 2 == 0", f"{a} <= {b}", f"{a} + {b} > 1"])
            if chance(rng, 0.4) and len(body) == 1:
                data = self._any_element(axes, self.params[0])
                body = [f"if {data} > T.{self.params[0].dtype}(1):", f"    {body[0]}"]
            else:
                head.append(f"T.where({condition})")
        self.stages.append((loops, [f'with T.block("{name}"):', *[f"    {line}" for line in head + body]]))

    def text(self, share_loops: bool) -> str:
        sizes = sorted({extent.size for tensor in self.params for extent in tensor.shape} - {""})
        if sizes:
            lines = [f"{size} = T.int32()" for size in sizes]
            lines += [f"{t.name} = T.match_buffer({t.name.lower()}, {t.declaration})" for t in self.params]
            signature = [f"{tensor.name.lower()}: T.handle" for tensor in self.params]
        else:
            lines, signature = [], [f"{tensor.name}: T.Buffer({tensor.declaration})" for tensor in self.params]
        lines += [f"{tensor.name} = T.alloc_buffer({tensor.declaration})" for tensor in self.temporaries]
        outer = [f"for t in range({self.repeats}):"] * (self.repeats > 1)
        open_loops: list[str] = []
        for loops, body in self.stages:
            shared = len(outer) * bool(open_loops) + (
                share_loops and bool(loops) and loops[:1] == open_loops[len(outer) :][:1]
            )
            open_loops = outer + loops
            lines += ["    " * level + loop for level, loop in enumerate(open_loops)][shared:]
            lines += ["    " * len(open_loops) + line for line in body]
        return f"@T.prim_func\ndef main({', '.join(signature)}):\n" + "".join(f"    {line}\n" for line in lines)


def _points(extents: Sequence[_Extent]) -> int:
    count = 1
    for extent in extents:
        count *= extent.const + 8 * bool(extent.size)
    return count
