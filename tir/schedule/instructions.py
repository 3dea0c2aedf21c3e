"""How TVM's traces spell each primitive, and what both forms of a trace share."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

from tir.ir import build
from tir.ir.dtype import FLOAT32, INT64, dtype_of
from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer, Const, Expr, Var
from tir.ir.printer import identifier
from tir.ir.stmt import BlockId
from tir.ir.visit import loads_in
from tir.schedule import schedule as _defines_the_primitives  # noqa: F401
from tir.schedule.index_map import IndexMap
from tir.schedule.state import PRIMITIVES, Primitive
from tir.schedule.step import BlockRef, Handle, IntRef, LoopRef, Step
from tir.script.operators import to_expr
from tir.script.source import suggestion

MAX_STEPS = 100_000
MAX_NESTING = 16


@dataclass(frozen=True)
class Instruction:
    """Where the arguments of a primitive go in JSON. `*name` takes all the inputs that are left."""

    kind: str
    inputs: tuple[str, ...]
    attrs: tuple[str, ...]
    makes: str  # The letter of its outputs.


def _instruction(kind: str, inputs: str, attrs: str = "", makes: str = "") -> Instruction:
    return Instruction(kind, tuple(inputs.split()), tuple(attrs.split()), makes)


# `buffer` is one argument, ("read", 0), and two attrs.
_BUFFER = "buffer_position buffer_is_written"
INSTRUCTIONS = {
    "get_block": _instruction("GetSBlock", "", "name func_name", "b"),
    "get_loops": _instruction("GetLoops", "block", "", "l"),
    "get_child_blocks": _instruction("GetChildBlocks", "block_or_loop", "", "b"),
    "get_producers": _instruction("GetProducers", "block", "", "b"),
    "get_consumers": _instruction("GetConsumers", "block", "", "b"),
    "get_output_blocks": _instruction("GetOutputBlocks", "scope_block", "", "b"),
    "sample_categorical": _instruction("SampleCategorical", "", "candidates probs", "v"),
    "sample_perfect_tile": _instruction("SamplePerfectTile", "loop", "n max_innermost_factor", "v"),
    "sample_partitioned_tile": _instruction("SamplePartitionedTile", "loop", "n partition_pos innerpart_factor", "v"),
    "sample_compute_location": _instruction("SampleComputeLocation", "block", "", "l"),
    "split": _instruction("Split", "loop *factors", "preserve_unit_iters disable_predication", "l"),
    "loop_partition": _instruction("LoopPartition", "loop *factors", "preserve_unit_iters", "l"),
    "fuse": _instruction("Fuse", "*loops", "preserve_unit_iters", "l"),
    "reorder": _instruction("Reorder", "*ordered_loops"),
    "merge": _instruction("Merge", "*loops", "", "l"),
    "add_unit_loop": _instruction("AddUnitLoop", "block_or_loop", "", "l"),
    "parallel": _instruction("Parallel", "loop"),
    "vectorize": _instruction("Vectorize", "loop"),
    "unroll": _instruction("Unroll", "loop"),
    "compute_at": _instruction("ComputeAt", "block loop", "preserve_unit_loops index"),
    "reverse_compute_at": _instruction("ReverseComputeAt", "block loop", "preserve_unit_loops index"),
    "compute_inline": _instruction("ComputeInline", "block"),
    "reverse_compute_inline": _instruction("ReverseComputeInline", "block"),
    "cache_read": _instruction("CacheRead", "block consumer_blocks", "read_buffer_index storage_scope", "b"),
    "cache_write": _instruction("CacheWrite", "block consumer_blocks", "write_buffer_index storage_scope", "b"),
    "cache_inplace": _instruction("CacheInplace", "block", "read_buffer_index storage_scope", "b"),
    "cache_index": _instruction("CacheIndex", "block", "storage_scope cse_thresh", "b"),
    "reindex_cache_read": _instruction("ReindexCacheRead", "block index_map", "read_buffer_index storage_scope", "b"),
    "reindex_cache_write": _instruction(
        "ReindexCacheWrite", "block index_map", "write_buffer_index storage_scope", "b"
    ),
    "reindex": _instruction("ReIndex", "block", _BUFFER, "b"),
    "decompose_reduction": _instruction("DecomposeReduction", "block loop", "", "b"),
    "decompose_padding": _instruction("DecomposePadding", "block loop", "", "b"),
    "rfactor": _instruction("RFactor", "loop", "factor_axis", "b"),
    "fuse_reduction_epilogue": _instruction("FuseReductionEpilogue", "reduction_block epilogue_block"),
    "annotate": _instruction("Annotate", "block_or_loop ann_val", "ann_key"),
    "unannotate": _instruction("Unannotate", "block_or_loop", "ann_key"),
    "transform_layout": _instruction(
        "TransformLayout", "block index_map", f"{_BUFFER} pad_value assume_injective_transform"
    ),
    "transform_block_layout": _instruction("TransformBlockLayout", "block", "index_map"),
    "reorder_block_iter_var": _instruction("ReorderBlockIterVar", "block new_order"),
    "pad_einsum": _instruction("PadEinsum", "block", "padding"),
    "rolling_buffer": _instruction("RollingBuffer", "block", "write_buffer_index"),
    "storage_align": _instruction("StorageAlign", "block", "buffer_index axis factor offset"),
    "set_scope": _instruction("SetScope", "block", "buffer_index storage_scope"),
    "blockize": _instruction("Blockize", "target", "preserve_unit_iters", "b"),
    "enter_postproc": _instruction("EnterPostproc", ""),
}
FLAGS = frozenset({"preserve_unit_iters", "disable_predication", "preserve_unit_loops", "assume_injective_transform"})

_FOR_GPUS = "it is for GPUs, and tir runs on CPUs"
_UNPROVED = "it cannot be proved to keep the answer"
# These load, so that the steps before the postprocessors can still be replayed. By name: TVM's kind, and why not.
UNSUPPORTED = {
    "bind": ("Bind", _FOR_GPUS),
    "read_at": ("ReadAt", _FOR_GPUS),
    "write_at": ("WriteAt", _FOR_GPUS),
    "set_axis_separator": ("SetAxisSeparator", "buffers are flat, row-major memory"),
    "tensorize": ("Tensorize", "tir has no tensor intrinsics; vectorize the loop instead"),
    "annotate_buffer_access": ("AnnotateBufferAccess", _UNPROVED),
    "unsafe_set_dtype": ("UnsafeSetDType", _UNPROVED),
    "unsafe_hide_buffer_access": ("UnsafeHideBufferAccess", _UNPROVED),
}


@dataclass(frozen=True, eq=False)
class OpenIndexMap(IndexMap):
    """A loaded map that mentions sampled numbers, or sizes by name. A replay fills them in."""

    free: Mapping[Var, IntRef | str] = field(default_factory=dict)


def place(position: int, name: str) -> str:
    return f"step {position} ({name})"


def refuse_unsupported(position: int, name: str) -> None:
    if name in UNSUPPORTED:
        kind, reason = UNSUPPORTED[name]
        raise ScheduleError(f"{place(position, name)}: TVM's {kind} is not supported: {reason}")


def primitive_named(name: str) -> Primitive:
    if name not in PRIMITIVES:
        raise ScheduleError(f"there is no primitive {name:.80}{suggestion(name, PRIMITIVES)}")
    return PRIMITIVES[name]


@cache
def variadic_parameter(signature: inspect.Signature) -> str | None:
    return next((p.name for p in signature.parameters.values() if p.kind is p.VAR_POSITIONAL), None)


def complete(primitive: Primitive, given: Mapping[str, object]) -> dict[str, object]:
    """Arguments by name, in order and with defaults, as a recorded step has them."""
    parameters = primitive.signature.parameters
    for name in given:
        if name not in parameters:
            raise ScheduleError(f"{primitive.name} has no argument {name:.80}{suggestion(name, parameters)}")
    arguments = {name: given.get(name, parameter.default) for name, parameter in parameters.items()}
    for name, value in arguments.items():
        if parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            if not isinstance(value, list | tuple):
                raise ScheduleError(f"{primitive.name} needs a list of {name}")
            arguments[name] = tuple(value)
        elif value is inspect.Parameter.empty:
            raise ScheduleError(f"{primitive.name} needs the argument {name}")
        elif name in FLAGS and value in (0, 1):
            arguments[name] = bool(value)
    return arguments


def new_handle(primitive_name: str, name: str) -> Handle:
    """A stand-in for an output of a loaded step. Only its identity and its class matter."""
    letter = INSTRUCTIONS[primitive_name].makes if primitive_name in INSTRUCTIONS else name[:1]
    return LoopRef("root") if letter == "l" else IntRef(None) if letter == "v" else BlockRef(BlockId())


def handle_names(steps: Iterable[Step]) -> dict[Handle, str]:
    letters = {BlockRef: "b", LoopRef: "l", IntRef: "v"}
    handles = [handle for step in steps for handle in step.outputs]
    return {handle: f"{letters[type(handle)]}{number}" for number, handle in enumerate(handles)}


def variable_names(index_map: IndexMap, handles: Mapping[Handle, str]) -> dict[Var | Buffer, str]:
    """Distinct names for the variables of a map, its own and the free ones."""
    free = index_map.free if isinstance(index_map, OpenIndexMap) else {}
    used = {var for index in index_map.indices for var in index.vars}.difference(index_map.variables)
    names: dict[Var | Buffer, str] = {
        var: handles[meaning] if isinstance(meaning := free.get(var), IntRef) else var.name for var in used
    }
    names.update((load.buffer, identifier(load.buffer.name)) for load in loads_in(*index_map.indices))
    for var in index_map.variables:
        name = identifier(var.name)
        while name in names.values() or name in handles.values():
            name += "_"
        names[var] = name
    return names


def written_arguments(step: Step) -> dict[str, object]:
    """A step's arguments in the forms that TVM reads."""
    arguments = dict(step.arguments)
    if step.name == "get_block":
        arguments["func_name"] = arguments.get("func_name") or "main"
    index_map, pad_value = arguments.get("index_map"), arguments.get("pad_value")
    if isinstance(index_map, IndexMap) and isinstance(pad_value, int | float | Expr):
        variables = tuple(Var(f"i{n}") for n in range(len(index_map.indices)))
        arguments["pad_value"] = IndexMap(variables, (_exactly(pad_value),))
    return arguments


def _exactly(number: int | float | Expr) -> Expr:
    """In TVM's usual type for it, unless that would lose digits."""
    if isinstance(number, Expr) or (isinstance(number, int) and INT64.lo <= number < 1 << 64):
        return to_expr(number)
    narrow = build.const(number, FLOAT32)
    return narrow if isinstance(narrow, Const) and narrow.value == number else build.const(number, dtype_of("float64"))
