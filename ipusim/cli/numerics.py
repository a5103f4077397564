"""Prints what `run --numerics` found."""

import math
from collections import defaultdict

from rich.console import Console
from rich.text import Text

from ipusim.numerics.findings import Fault, Numerics
from ipusim.profiling.terminal import table
from ipusim.profiling.words import printable

_NODES_SHOWN = 10


def show_numerics(numerics: Numerics) -> None:
    console = Console()
    console.print()
    console.print(Text.assemble(("Numerics  ", "bold"), printable(_verdict(numerics))), soft_wrap=True)
    rows = [
        (row.name, f"{row.own_error:.2g}", f"{row.error:.2g}", f"{row.largest:.4g}", f"{row.flushed:.1%}")
        for row in numerics.nodes[:_NODES_SHOWN]
        if row.own_error or row.error
    ]
    if rows:
        console.print(table(["Node", "Own error", "In all", "Largest", "Flushed"], rows))
        console.print(Text("Errors are relative to float32. Flushed values are zero only in half precision.", "dim"))
    else:
        console.print("No node differs from float32.")


def _verdict(numerics: Numerics) -> str:
    if not (first := numerics.first_fault):
        return "No node overflows or makes a NaN."
    nodes: dict[tuple[str, str], list[Fault]] = defaultdict(list)
    for fault in numerics.faults:
        nodes[fault.name, fault.type].append(fault)
    deeds, later = ", and to ".join(map(_deed, nodes[first.name, first.type])), len(nodes) - 1
    return f"{first.name} ({first.type}) is the first to {deeds}." + (
        f" {later:,} later node(s) overflow or make a NaN too." if later else ""
    )


def _deed(fault: Fault) -> str:
    if fault.magnitude is None:
        return f"{'hold' if fault.type == 'Input' else 'make'} a NaN, in {fault.count:,} value(s)"
    size = "beyond even float32" if fault.magnitude == math.inf else f"up to {fault.magnitude:.4g}"
    return f"overflow, in {fault.count:,} value(s) {size}"
