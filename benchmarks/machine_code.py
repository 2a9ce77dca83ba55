"""Reads what nvcc made of the CUDA kernels. It needs cuobjdump from PyPI, and no GPU."""

import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

Loop = tuple[int, int]  # Its first and last address.


@dataclass
class Kernel:
    resources: dict[str, int]
    code: dict[int, str]  # By address.

    def loops(self) -> list[Loop]:
        """What a branch leads back over, up to the last way out."""
        end = max(address for address, text in self.code.items() if "EXIT" in text)
        last_of = {
            int(target[1], 16): address
            for address, text in self.code.items()
            if (target := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and address < end
        }
        return [(first, last) for first, last in last_of.items() if first <= last]

    def inside(self, loops: list[Loop]) -> list[str]:
        return [text for at, text in self.code.items() if any(a <= at <= b for a, b in loops)]

    def nested_in(self, loop: Loop) -> list[Loop]:
        return [it for it in self.loops() if it != loop and loop[0] <= it[0] and it[1] <= loop[1]]

    def has(self, loop: Loop, pattern: str) -> bool:
        return any(re.search(pattern, text) for text in self.inside([loop]))

    def instructions_of_a_turn(self, loop: Loop, turns: tuple[int, ...]) -> int:
        """Counts both sides of every branch. Loops in it, and in those, take `turns` turns."""
        nested = self.nested_in(loop)
        children = [it for it in nested if not any(it in self.nested_in(up) for up in nested)]
        own = len(self.inside([loop])) - len(self.inside(children))
        if not children or turns[0] == 0:
            return own
        return own + turns[0] * sum(self.instructions_of_a_turn(it, turns[1:]) for it in children)


def dump(binary: Path, *arguments: str) -> str:
    files = metadata.files("nvidia-cuda-cuobjdump") or []
    program = Path(next(file for file in files if file.name == "cuobjdump").locate())
    only_its_folder = {"PATH": str(program.parent)}  # nvdisasm is there too.
    return subprocess.check_output([program, *arguments, binary], text=True, env=only_its_folder)


def kernels_in(binary: Path, architecture: str) -> dict[str, Kernel]:
    """Each is named after its tasks and its case, as in "Update Bf16"."""
    text = dump(binary, "--dump-sass", "--dump-resource-usage", "--gpu-architecture", architecture)
    usage = dict(re.findall(r"Function (\S+):\n(.*)", text))
    found = {}
    for section in text.split("Function : ")[1:]:
        symbol = section.split()[0]
        name = " ".join(re.findall(r"\d([A-Z][A-Za-z0-9]+?)(?:Tasks|Case)", symbol))
        resources = {key: int(n) for key, n in re.findall(r"([A-Z]+):(\d+)", usage[symbol])}
        code = {int(at, 16): op for at, op in re.findall(r"/\*([0-9a-f]{4,5})\*/(.*?);", section)}
        if name in found:
            raise ValueError(f"two kernels are named {name!r}")
        found[name] = Kernel(resources, code)
    return found
