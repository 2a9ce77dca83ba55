"""Counts the instructions of the CUDA kernels' main loops, for each byte that they move.

    python benchmarks/instructions.py

It reads the machine code of the installed library, and needs no GPU. From the counts it predicts
the time of a step of LLaMA-7B.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import slimstep
from machine_code import Kernel, Loop, kernels_in

LIBRARY = Path(slimstep.__file__).with_name("libslimstep.so")
ARCHITECTURES = "sm_80", "sm_90"
GRADIENT_LOAD = r"LDG\S*\.(128|U16)"


@dataclass(frozen=True)
class MainLoop:
    """In bf16 at a width of 4,096, or 5,461 where that is odd, and at rank 256."""

    kernel: str
    elements: int  # of one thread, in one turn
    bytes_an_element: float
    budget: float = 8
    # Of the loops inside it, and of those inside them. None for a loop without a barrier.
    inner_turns: tuple[int, ...] | None = None
    # The other loop is for runs with a gradient that is not finite.
    is_the_shorter: bool = False

    def loops(self, kernel: Kernel) -> list[Loop]:
        """One for each side, or way, that the kernel has."""
        reading = [it for it in kernel.loops() if kernel.has(it, GRADIENT_LOAD)]
        waiting = [it for it in reading if kernel.has(it, r"\bBAR\b")]
        if self.inner_turns is not None:
            return waiting
        apart = {it for loop in waiting for it in (loop, *kernel.nested_in(loop))}
        return [it for it in reading if it not in apart and not kernel.nested_in(it)]

    def instructions_an_element(self, kernels: dict[str, Kernel]) -> float:
        kernel = kernels[self.kernel]
        turns = self.inner_turns or ()
        counts = [kernel.instructions_of_a_turn(it, turns) for it in self.loops(kernel)]
        return (min if self.is_the_shorter else max)(counts) / self.elements

    def instructions_a_byte(self, kernels: dict[str, Kernel]) -> float:
        return self.instructions_an_element(kernels) / self.bytes_an_element


# The two budgets above 10 only keep those loops from growing. docs/kernels.md has the cause.
MAIN_LOOPS = {
    "slim": MainLoop("Sweep Bf16", 16, 6, inner_turns=(0,)),
    "slim, int8 weights": MainLoop("Sweep Int8", 16, 4, budget=12.5, inner_turns=(0,)),
    "adamw": MainLoop("AdamW Bf16State", 8, 14, is_the_shorter=True),
    "adamw, 8-bit state": MainLoop("AdamW Bf16Codes", 8, 10, is_the_shorter=True),
    "adamw, 8-bit state, fp32": MainLoop("AdamW Fp32Codes", 8, 16, is_the_shorter=True),
    "adamw, 8-bit state, int8 weights": MainLoop(
        "AdamW Int8Codes", 8, 8, budget=12, is_the_shorter=True
    ),
    "update": MainLoop("Update Bf16", 16, 6),
    "update, odd width": MainLoop("Update OddBf16", 8, 6),
    "update, int8 weights": MainLoop("Update Int8", 16, 4, budget=10),
    "reduce": MainLoop("Reduce Bf16", 32, 2),
    "reduce, odd width": MainLoop("Reduce OddBf16", 16, 2),
    "sketch, right": MainLoop("Sketch Bf16", 32, 2.25, inner_turns=(1, 8)),
    "sketch, right, fp32": MainLoop("Sketch Fp32", 32, 4.25, inner_turns=(1, 8)),
    "sketch, left": MainLoop("Sketch Bf16", 32, 2.25),
    "adafactor's norm": MainLoop("Norm Bf16", 32, 2),
    "adafactor's update": MainLoop("Apply Bf16", 8, 6),
    "adafactor's update, int8 weights": MainLoop("Apply Int8", 8, 4, budget=10),
}


@dataclass(frozen=True)
class Card:
    architecture: str
    bytes_a_second: float
    instructions_a_second: float  # of threads: 128 a clock on each multiprocessor


CARDS = {
    "A100": Card("sm_80", 2.04e12, 108 * 128 * 1.41e9),
    "H100": Card("sm_90", 3.35e12, 132 * 128 * 1.98e9),
}
ISSUED_SHARE = 0.75  # A guess at what real code reaches.
LINEAR_WEIGHTS, TABLE_WEIGHTS = 6.476e9, 0.262e9
# The loops of the linear layers, the bytes a weight of their smaller kernels, and the tables' loop.
STEPS = {
    "Slim": (["slim"], 0.25, "slim"),
    "AdamW": (["adamw"], 0, "adamw"),
    "8-bit AdamW": (["adamw, 8-bit state"], 0.1, "adamw"),
    "APOLLO's sketch, rank 256": (["sketch, right", "update"], 1, "adamw"),
    "APOLLO-Mini": (["reduce", "update"], 0, "adamw"),
}


def predicted_seconds(step: str, card: Card, kernels: dict[str, Kernel]) -> float:
    def seconds(name: str) -> float:
        loop = MAIN_LOOPS[name]
        issuing = loop.instructions_an_element(kernels) / card.instructions_a_second / ISSUED_SHARE
        return max(loop.bytes_an_element / card.bytes_a_second, issuing)

    loops, other_bytes, of_tables = STEPS[step]
    linear = sum(map(seconds, loops)) + other_bytes / card.bytes_a_second
    return LINEAR_WEIGHTS * linear + TABLE_WEIGHTS * seconds(of_tables)


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    code = {name: kernels_in(LIBRARY, name) for name in ARCHITECTURES}
    print(f"{'instructions a byte':34} bytes  {'  '.join(code)}  budget")
    for name, loop in MAIN_LOOPS.items():
        counts = "".join(f"{loop.instructions_a_byte(it):7.1f}" for it in code.values())
        print(f"{name:34} {loop.bytes_an_element:5}{counts} {loop.budget:7}")
    print(f"\n{'a step of LLaMA-7B, predicted':34} {'      '.join(CARDS)}")
    for step in STEPS:
        times = [predicted_seconds(step, it, code[it.architecture]) for it in CARDS.values()]
        print(f"{step:30}" + "".join(f"{1e3 * it:7.1f} ms" for it in times))


if __name__ == "__main__":
    main()
