"""Random calls of the primitives, users' own included."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from tir.ir.build import is_op
from tir.ir.errors import ScheduleError
from tir.ir.expr import Op
from tir.ir.stmt import AxisKind, Block, Store
from tir.ir.visit import loads_in, read_buffers, write_buffers
from tir.postproc.handles import handle_of
from tir.schedule.queries import consumers, producers
from tir.schedule.schedule import Schedule
from tir.schedule.site import all_blocks, find_block
from tir.schedule.state import PRIMITIVES
from tir.schedule.step import BlockRef, LoopRef
from tir.testing.random_values import chance

# Steps that build up a nest are drawn more often, since the others have little to work on without them.
_WEIGHTS = {"split": 6, "reorder": 4, "compute_at": 6, "fuse": 3, "parallel": 3, "vectorize": 3}
_WEIGHTS |= {"reverse_compute_at": 3, "store_at": 3, "decompose_reduction": 2, "cache_write": 2, "rfactor": 2}


def rewriting_primitives() -> list[str]:
    """The primitives that change a program."""
    return [name for name in PRIMITIVES if not name.startswith(("get_", "sample_", "enter_", "unannotate"))]


class _Draw:
    """Arguments for one step, around one block."""

    def __init__(self, sch: Schedule, rng: Random, name: str) -> None:
        self.sch, self.rng, self.name = sch, rng, name
        self.blocks = all_blocks(sch.func)[1:]
        if not self.blocks:
            raise ScheduleError("the program has no block")
        suited = [block for block in self.blocks if self._suits(block)]
        self.node = rng.choice(suited if suited and not chance(rng, 0.1) else self.blocks)
        self.block = handle_of(sch, self.node)
        self.reading = chance(rng, 0.5)

    def _suits(self, block: Block) -> bool:
        site = find_block(self.sch.func, block.id)
        if self.name in ("rfactor", "decompose_reduction", "fuse_reduction_epilogue"):
            return bool(block.axes_of(AxisKind.REDUCE))
        if self.name in ("store_at", "rolling_buffer"):
            return any(len(loop.body) > 1 for loop in site.loops) and bool(consumers(site))
        if self.name == "decompose_padding":
            return any(isinstance(stmt, Store) and is_op(stmt.value, Op.IF_THEN_ELSE) for stmt in block.body)
        if self.name == "cache_inplace":
            return any(buffer in write_buffers(block) for buffer in read_buffers(block))
        if self.name.startswith("reverse_"):
            return bool(producers(site))
        return self.name not in ("compute_at", "compute_inline") or bool(consumers(site))

    def relative(self, find: Callable[..., list[Block]] | None = None) -> BlockRef:
        found = find(find_block(self.sch.func, self.node.id)) if find else []
        return handle_of(
            self.sch, self.rng.choice(found or [b for b in self.blocks if b is not self.node] or self.blocks)
        )

    def loops(self, block: BlockRef | None = None) -> list[LoopRef]:
        loops: list[LoopRef] = self.sch.get_loops(block or self.block)
        if not loops:
            raise ScheduleError("the block has no loop")
        return loops

    def loop(self) -> LoopRef:
        if self.name in ("compute_at", "reverse_compute_at", "compute_with"):
            find = {"compute_at": consumers, "reverse_compute_at": producers}.get(self.name)
            return self.rng.choice(self.loops(self.relative(find)))
        loops = self.loops()
        return loops[-1] if self.name == "vectorize" and chance(self.rng, 0.7) else self.rng.choice(loops)

    def band(self) -> list[LoopRef]:
        rng, loops = self.rng, self.loops()
        if self.name == "merge":
            level, others = rng.randrange(len(loops)), self.loops(self.relative())
            return [loops[level], others[min(level, len(others) - 1)]]
        first = rng.randrange(max(len(loops) - 1, 1))
        band = loops[first : first + rng.randint(2, 3 if self.name == "fuse" else 6)]
        return band if self.name == "fuse" else rng.sample(band, len(band))

    def factors(self) -> list[int | None]:
        rng = self.rng
        factors: list[int | None] = [rng.choice([2, 3, 4, 1, 5, 8, 16]) for _ in range(1 + chance(rng, 0.2))]
        factors.insert(rng.randint(0, len(factors)) if chance(rng, 0.3) else 0, None)
        return factors

    def buffer_index(self, reading: bool) -> int:
        return self.rng.randrange(len(read_buffers(self.node) if reading else write_buffers(self.node)) or 1)

    def _unused_axes(self) -> list[int]:
        """Those that one of the block's accesses leaves out of its indices."""
        stores = [stmt for stmt in self.node.body if isinstance(stmt, Store)]
        nodes = stores if self.name.endswith("write") else loads_in(*[store.value for store in stores])
        indices = self.rng.choice([node.indices for node in nodes] or [()])
        return [n for n, axis in enumerate(self.node.axes) if not any(axis.var in index.vars for index in indices)]

    def index_map(self) -> Callable[..., list[Any]]:
        rng = self.rng
        shape, at, factor = rng.randint(0, 6), rng.randint(0, 3), rng.choice([2, 4, 3])
        unused = self._unused_axes() if self.name.startswith("reindex_") else []

        def mapped(*old: Any) -> list[Any]:
            new = [index for n, index in enumerate(old) if n not in unused]
            old, k = tuple(new), at % max(len(new), 1)
            if not new or shape == 0:
                return new[::-1]
            new[k : k + 1] = [[new[k] // factor], [new[k] + factor], [(new[k] + new[0]) % 5], [new[k] * 2], [new[k]]][
                max(shape - 2, 0)
            ]
            return new + [old[k] % factor] * (shape == 1)

        return mapped

    def argument(self, parameter: str, annotation: str) -> Any:
        """By the parameter's name where that says more than its type."""
        rng, rank = self.rng, len(self.node.axes)
        by_name: dict[str, Callable[[], Any]] = {
            "block": lambda: self.block,
            "reduction_block": lambda: self.block,
            "epilogue_block": lambda: self.relative(consumers),
            "consumer_blocks": lambda: [self.relative(consumers)] * chance(rng, 0.2),
            "factors": self.factors,
            "index": lambda: rng.choice([-1, -1, -2, 0, 1]),
            "read_buffer_index": lambda: self.buffer_index(True),
            "write_buffer_index": lambda: self.buffer_index(False),
            "buffer_index": lambda: self.buffer_index(False),
            "buffer": lambda: ("read" if self.reading else "write", self.buffer_index(self.reading)),
            "storage_scope": lambda: "global",
            "index_map": self.index_map,
            "pad_value": lambda: rng.choice([None, 0]),
            "factor_axis": lambda: rng.choice([0, -1, 1]),
            "axis": lambda: rng.choice([0, 0, -2, -1]),
            "target": lambda: [self.block, self.relative(consumers)] if chance(rng, 0.2) else self.loop(),
            "factor": lambda: rng.choice([4, 3, 16]),
            "padding": lambda: [rng.choice([1, 2, 4]) for _ in range(rank)],
            "new_order": lambda: rng.sample(range(rank), rank),
            "memory": lambda: rng.choice(["auto", "auto", "register"]),
            "positions": lambda: {self.block: rng.randint(0, rank), self.relative(): rng.randint(0, 2)},
            "ann_key": lambda: "pragma_auto_unroll_max_step",
            "ann_val": lambda: rng.choice([16, 64]),
        }
        if parameter in by_name:
            return by_name[parameter]()
        if "LoopRef" in annotation and not ("BlockRef" in annotation and chance(rng, 0.3)):
            return None if "None" in annotation and chance(rng, 0.5) else self.loop()
        if "BlockRef" in annotation:
            return self.block
        return chance(rng, 0.5) if "bool" in annotation else rng.randint(0, 3)


def weighted_choice(rng: Random, primitives: Sequence[str]) -> str:
    return rng.choice([name for name in primitives for _ in range(_WEIGHTS.get(name, 1))])


def draw_step(sch: Schedule, rng: Random, name: str) -> tuple[list[LoopRef], dict[str, Any]]:
    """Arguments for a call of one primitive: the loops that it takes by position, and the rest by name."""
    draw = _Draw(sch, rng, name)
    band: list[LoopRef] = []
    arguments = {}
    for parameter in PRIMITIVES[name].signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            band = draw.band()
        elif parameter.default is parameter.empty or chance(rng, 0.3):
            arguments[parameter.name] = draw.argument(parameter.name, str(parameter.annotation))
    return band, arguments


def random_step(sch: Schedule, rng: Random, primitives: Sequence[str] | None = None) -> None:
    """Takes one random step, or raises ScheduleError and changes nothing. The parameters keep their shapes."""
    name = weighted_choice(rng, rewriting_primitives() if primitives is None else primitives)
    params = sch.func.params
    with sch.all_or_nothing():
        band, arguments = draw_step(sch, rng, name)
        PRIMITIVES[name].method(sch, *band, **arguments)
        if sch.func.params != params:
            raise ScheduleError("the step lays a parameter out anew")


def random_schedule(
    sch: Schedule, rng: Random, attempts: int = 12, primitives: Sequence[str] | None = None
) -> list[ScheduleError]:
    """Tries `attempts` random steps, and returns the refusals."""
    refusals = []
    for _ in range(attempts):
        try:
            random_step(sch, rng, primitives)
        except ScheduleError as refusal:
            refusals.append(refusal)
    return refusals
