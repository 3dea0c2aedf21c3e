"""The `tir` command. Program and trace files are read, never executed."""

from __future__ import annotations

import argparse
import io
import json
import os
import re
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any

import tir
from tir.ir.errors import ArgumentError, Error

if TYPE_CHECKING:
    from tir.ir.stmt import Func
    from tir.schedule.schedule import Schedule

Options = argparse.Namespace
BAD_INPUT, WRONG_ANSWER, INTERRUPTED, CLOSED_PIPE = 2, 1, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    options = _options(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"tir: warning: {message}", file=sys.stderr)
            status = options.command(options)
        sys.stdout.flush()
    except Error as error:
        print(f"tir: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as problem:  # A closed pipe or a full disk.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        if isinstance(problem, BrokenPipeError):
            return CLOSED_PIPE
        print(f"tir: error: {problem}", file=sys.stderr)
        return BAD_INPUT
    return int(status or 0)


def _options(argv: Sequence[str] | None) -> Options:
    parser = _parser()
    options, others = parser.parse_known_args(argv)  # argparse alone takes no inputs after an option.
    if others and (not options.takes_inputs or any(re.match(r"-[^\d.]", other) for other in others)):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.inputs += others
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tir", description=tir.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[Options], object], takes_inputs: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(command=run, inputs=[], takes_inputs=takes_inputs)
        sub.add_argument("program", metavar="PROGRAM", help="a TVMScript file")
        if takes_inputs:
            about = ".npy files in parameter order, or NAME=FILE.npy or NAME=NUMBER; the rest are random"
            sub.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help=about)
        sub.add_argument("--function", metavar="NAME", help="one of several functions in the file")
        source = sub.add_mutually_exclusive_group()
        source.add_argument("--trace", metavar="FILE", help="a trace, in JSON or Python, or a TVM database folder")
        source.add_argument("--auto", action="store_true", help="schedule it automatically")
        sub.add_argument("--postproc", action="store_true", help="run the postprocessors afresh, not the trace's")
        sub.add_argument("--target", help="such as x86-64-v3 or aarch64 (default: this machine)")
        sub.add_argument("--cores", type=int, metavar="N", help="the target's cores")
        sub.add_argument("--size", action="append", default=[], metavar="NAME=N", help="a symbolic size's value")
        sub.add_argument("--seed", type=_natural, default=0, metavar="N", help="for samples, searches and inputs")
        return sub

    sub = command(apply)
    sub.add_argument("--show", choices=("script", "nest", "trace", "json", "diff"), default="script")
    sub.add_argument("--passes", metavar="A,B", help="lowering passes to run afterwards, or all")
    sub.add_argument("--print-after-all", action="store_true", help="print the program after each pass")
    sub.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")
    sub = command(emit)
    sub.add_argument("--name", help="of the C function (default: the output file's or the function's)")
    sub.add_argument("-o", "--output", metavar="FILE.c", help="write FILE.c and FILE.h")
    sub = command(run, takes_inputs=True)
    sub.add_argument("--seconds", type=_seconds, default=0.3, help="how long to keep timing (default: 0.3)")
    sub.add_argument("-o", "--output", metavar="FOLDER", help="save each output there, as NAME.npy")
    sub = command(check, takes_inputs=True)
    sub.add_argument("--against", metavar="OTHER", help="prove that this program gives the same answer")
    sub = command(tune, takes_inputs=True)
    sub.add_argument("--seconds", type=_seconds, default=60, help="how long to search (default: 60)")
    sub.add_argument("--database", metavar="PATH", help="keep the trials here, and resume from them")
    sub.add_argument("--plot", metavar="FILE.png", help="draw the trials; needs matplotlib")
    sub.add_argument("-o", "--output", metavar="FILE", help="save the trace, in JSON if FILE ends in .json")
    sub = command(explain, takes_inputs=True)
    sub.add_argument("--profile", action="store_true", help="run it, and say where the time goes")
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata  # Slow to import, so not for every command.

        found = next(iter(metadata.distributions(name="tir-rewriter")), None)
        print(f"tir {found.version if found else '(not installed)'}")
        parser.exit()


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 <= (seconds := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a length of time")
    return seconds


def apply(options: Options) -> None:
    """Print the scheduled program."""
    sch = _schedule(options)
    if options.show in ("trace", "json", "diff"):
        if options.passes or options.print_after_all:
            raise ArgumentError(f"--show {options.show} shows steps, so it cannot follow lowering passes")
        text = (
            sch.trace.diff(sch.original) + "\n" if options.show == "diff" else _trace_text(sch, options.show == "json")
        )
        return _output(options, text)

    def view(func: Func) -> str:
        return func.nest() + "\n" if options.show == "nest" else func.script()

    def dump(name: str, func: Func) -> None:
        print(f"# After {name}\n{view(func)}", flush=True)

    if not (options.passes or options.print_after_all):
        return _output(options, view(sch.func))
    passes = None if options.passes in (None, "all") else [name.strip() for name in options.passes.split(",")]
    lowered = tir.lower(sch, _target(options), passes, dump if options.print_after_all else None)
    if options.output or not options.print_after_all:
        _output(options, view(lowered))
    return None


def emit(options: Options) -> None:
    """Print the C, or write it with its header."""
    from tir.codegen.c.names import safe_function_name

    sch = _schedule(options)
    path = Path(options.output or "")
    name = options.name or (safe_function_name(path.stem) if path.stem and sch.func.name == "main" else None)
    c = tir.emit_c(sch, name, _target(options))
    if not options.output:
        sys.stdout.write(c.source)
        return
    if not path.name or path.is_dir():
        path /= c.name
    stem = path.with_suffix("") if path.suffix in (".c", ".h") else path
    for suffix, text in ((".c", c.source), (".h", c.header)):
        _write(options, Path(f"{stem}{suffix}"), text.encode())
    print(f"wrote {stem}.c and {stem}.h; compile with {' '.join(c.flags)}, and link with -lm")


def run(options: Options) -> None:
    """Build it, run it and print the time."""
    import numpy as np

    from tir.inputs import example_arguments
    from tir.ir.visit import stored_buffers
    from tir.profiling import run_times

    sch = _schedule(options)
    arguments = example_arguments(sch.func, _inputs(options, sch.func), options.seed)
    kernel = tir.build(sch, _target(options))
    outputs = {b: array for b, array in zip(sch.func.params, arguments) if b in stored_buffers(sch.func.root)}
    times = run_times(lambda: kernel(*arguments), list(outputs.values()), options.seconds)
    for buffer, array in outputs.items():
        if options.output:
            np.save(data := io.BytesIO(), array)
            _write(options, Path(options.output, f"{buffer.name}.npy"), data.getvalue())
        values = np.array2string(array.ravel(), 1000, precision=4, threshold=6, separator=", ")
        print(f"{buffer.name}: {buffer.dtype}{list(array.shape)} = {values}")
    median, best = statistics.median(times) * 1e3, min(times) * 1e3
    print(f"{median:.4g} ms (the median of {len(times)} runs; the best took {best:.4g} ms)")


def check(options: Options) -> int:
    """Prove the program and the trace, and compare the scheduled kernel with the unscheduled one."""
    from tir.inputs import example_arguments
    from tir.testing.assertions import difference, results

    sch = _schedule(options)
    print(f"proved: {options.program} is well formed and stays in bounds")
    if sch.steps:
        print(f"proved: each of the {len(sch.steps)} steps keeps the answer")
    if options.against:
        other = tir.load(options.against, options.function)
        try:
            tir.verify(other, sch.func)
        except tir.ScheduleError as error:
            if error.counterexample is None:
                raise
            print(f"tir: error: {error}", file=sys.stderr)
            return WRONG_ANSWER
        print(f"proved: it gives the same answer as {options.against}")
        return 0
    arguments = example_arguments(sch.func, _inputs(options, sch.func), options.seed)
    expected, got = (results(tir.build(each, _target(options), fma=False), arguments) for each in (sch.original, sch))
    if mismatch := difference(sch.original, expected, got):
        print(f"tir: error: the scheduled kernel differs from the unscheduled one: {mismatch}", file=sys.stderr)
        return WRONG_ANSWER
    print("tested: the scheduled and unscheduled kernels agree" if sch.steps else "tested: the kernel builds and runs")
    return 0


def tune(options: Options) -> None:
    """Search for a fast schedule by timing candidates, and print its trace."""
    sch = _schedule(options)
    given = {"inputs": _inputs(options, sch.func), "plot": options.plot, **_search_options(options, sch.func)}
    best = tir.tune(sch, options.seconds, options.database, **given)
    _output(options, _trace_text(best, as_json=(options.output or "").endswith(".json")))


def explain(options: Options) -> None:
    """Say for each stage what is vectorized, parallel, slid or recomputed, and if not, why."""
    sch = _schedule(options)
    print(tir.explain(sch, _target(options), options.profile, _inputs(options, sch.func)))


def _schedule(options: Options) -> Schedule:
    from tir.analysis.verifier import verify_program

    func = tir.load(options.program, options.function)
    try:
        verify_program(func)
    except tir.ProgramError as error:
        raise tir.ProgramError(f"{options.program}: {error}") from None
    if options.auto:
        return tir.autoschedule(func, **_search_options(options, func))
    sch = tir.Schedule(func, seed=options.seed)
    repairs = []
    if options.trace is not None:
        repairs = tir.Trace.load(options.trace, func).apply(sch, remove_postproc=options.postproc)
    if (options.postproc or any(repair.drops_postproc for repair in repairs)) and not tir.postproc.apply(sch):
        raise tir.ScheduleError("a postprocessor rejected the schedule")
    return sch


def _search_options(options: Options, func: Func) -> dict[str, Any]:
    from tir.inputs import example_sizes

    given = _inputs(options, func)
    sizes = example_sizes(func, given) if given or options.takes_inputs else {}  # Those that it will run at.
    estimates = {size.name: value for size, value in sizes.items()} or None
    return {"target": _target(options), "seed": options.seed, "estimates": estimates}


def _target(options: Options) -> tir.Target:
    if options.target not in (None, "host", "native"):
        return tir.Target(options.target, cores=options.cores)
    host = tir.Target.host()
    return host if options.cores is None else tir.Target(host.name, options.cores, host.caches, host.cpu)


def _inputs(options: Options, func: Func) -> dict[str, Any]:
    """By name. Files without a name fill the parameters in order, skipping pure outputs unless all are given."""
    from tir.codegen.arguments import results_of

    given, unnamed = {}, []
    for text in (*options.size, *options.inputs):
        name, equals, value = text.partition("=")
        if equals and name.isidentifier() and not os.path.exists(text):
            given[name] = _value(value)
        elif text in options.size:
            raise ArgumentError(f"--size takes NAME=N, not {text}")
        else:
            unnamed.append(_value(text))
    left = [param for param in func.params if param.name not in given]
    if len(unnamed) > len(left):
        raise ArgumentError(f"there are more inputs than parameters ({', '.join(p.name for p in func.params)})")
    inputs = [param for param in left if param not in results_of(func)]
    return given | {p.name: value for p, value in zip(inputs if len(unnamed) <= len(inputs) else left, unnamed)}


def _value(text: str) -> Any:
    import numpy as np

    for number in () if os.path.exists(text) else (int, float):
        with suppress(ValueError):
            return number(text)
    try:
        with open(text, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as problem:
        raise ArgumentError(f"cannot read {text}: {problem.strerror}") from None
    except (ValueError, EOFError, MemoryError, SyntaxError, TokenError) as problem:
        raise ArgumentError(f"{text} is not a .npy file of numbers: {problem}") from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _trace_text(sch: Schedule, as_json: bool) -> str:
    return f"{json.dumps(sch.trace.to_json()) if as_json else sch.trace}\n"


def _output(options: Options, text: str) -> None:
    if options.output:
        _write(options, Path(options.output), text.encode())
    else:
        sys.stdout.write(text)


def _write(options: Options, path: Path, data: bytes) -> None:
    """Whole or not at all, and never over a file that the command reads."""
    sources = [options.program, *options.inputs, *[text.partition("=")[2] for text in options.inputs]]
    if options.trace:
        sources += [options.trace, *Path(options.trace).glob("database_*.json")]
    try:
        if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
            raise ArgumentError(f"{path} is an input; write the result somewhere else")
        if path.exists() and not path.is_file():  # Such as /dev/null or a pipe.
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tir") as folder:
            Path(folder, path.name).write_bytes(data)
            Path(folder, path.name).replace(path)
    except OSError as problem:
        raise ArgumentError(f"cannot write {path}: {problem.strerror}") from None
