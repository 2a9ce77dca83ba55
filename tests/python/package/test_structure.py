"""The rules of the source's shape that docs/internals.md states."""

import re
from pathlib import Path

CSRC = Path(__file__).parents[3] / "csrc"
# A folder may include only those before it.
LAYERS = "ops sharding engine formats projections methods roles radius sampler libtorch bindings"


def sources(outside=()):
    files = (it for it in CSRC.rglob("*") if it.suffix in (".h", ".cpp"))
    named = ((it.relative_to(CSRC), it.read_text()) for it in files)
    return [it for it in named if it[0].parts[0] not in ("include", "temporal", *outside)]


def files_with(pattern, outside):
    return [str(path) for path, text in sources(outside) if re.search(pattern, text)]


def test_dependencies_point_one_way():
    order = LAYERS.split()
    for path, text in sources():
        for folder in re.findall(r'#include "csrc/(\w+)/', text):
            assert order.index(folder) <= order.index(path.parts[0]), path


def test_only_the_methods_know_the_methods():
    headers = "".join(it.read_text() for it in CSRC.glob("include/slimstep/*.h"))
    classes = re.findall(r"OptimizerWith<(\w+)>;", headers)
    assert "ApolloOptions" in classes
    assert files_with("|".join(classes) + r"|\.id [=!]= \d", ["methods"]) == []


def test_only_the_formats_know_the_codecs():
    # The self-check is the kernels' own test.
    pattern = r"StateFormat|moment_scales|_bits [=!]= \d|int8_of\("
    assert set(files_with(pattern, ["formats"])) == {
        "ops/self_check.cpp",
        "libtorch/int8_linear.cpp",
    }
