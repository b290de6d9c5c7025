"""The rules in docs/architecture.md about which file may depend on which."""

import ast
import re
from pathlib import Path

import pytest

from tests.support.processes import ROOT
from tests.test_stored import op_classes

PACKAGE = ROOT / "pytensor_ops"


def modules(*folders):
    paths = [path for folder in folders for path in sorted((PACKAGE / folder).rglob("*.py"))]
    assert paths
    return {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in paths}


def imports(tree):
    """Each imported name in full."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("tree", ["common_src", "cpu_src", "cuda_src"])
def test_includes_start_at_the_root_and_point_one_way(tree):
    texts = [path.read_text() for path in (ROOT / tree).rglob("*.*")]
    included = set(re.findall(r'^#include "(.+)"', "\n".join(texts), re.MULTILINE))
    assert {Path(name).parts[0] for name in included} == {tree, "common_src"}
    assert [name for name in included if not (ROOT / name).exists()] == []


def test_validation_is_only_in_the_shared_headers():
    sources = [path for tree in ("cpu_src", "cuda_src") for path in (ROOT / tree).rglob("*.*")]
    assert [
        p.name for p in sources if re.search(r"PO_VALIDATION|set_output\(", p.read_text())
    ] == []


def test_ops_import_no_bridge():
    above = r"pytensor_ops\.(backends|cuda|native|program|optim|rewrites|theano|_checking)\b"
    for name, tree in modules("ops", "_native").items():
        assert [i for i in imports(tree) if re.match(above, i)] == [], name


def test_the_bridges_and_the_cuda_mode_name_no_operation():
    homes = tuple({f"{cls.__module__}." for cls in op_classes()})
    operations = {cls.operation for cls in op_classes()}
    for name, tree in modules("backends", "cuda", "native", "program").items():
        # These are an Op's kernels for JAX and PyTorch, as cpu_src/ops has them for the CPU.
        if re.fullmatch(r"backends/arrays/[a-z]\w*\.py", name):
            continue
        assert [i for i in imports(tree) if f"{i}.".startswith(homes)] == [], name
        compared = [n for c in ast.walk(tree) if isinstance(c, ast.Compare) for n in ast.walk(c)]
        assert not {n.value for n in compared if isinstance(n, ast.Constant)} & operations, name


def test_the_planner_names_no_device():
    for name, tree in modules("program").items():
        assert [i for i in imports(tree) if re.match(r"pytensor_ops\.(cuda|native)", i)] == [], name


def test_private_names_of_pytensor_and_numba_are_only_in_compat():
    ours = {"self", "cls"}
    standard = {"_replace", "_getframe", "_identity"}  # Python's, and one of our own.
    for name, tree in modules(".").items():
        private = [i for i in imports(tree) if re.match(r"(pytensor|numba)\b.*\._", i)]
        private += [
            ast.unparse(node)
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)
            if node.attr not in standard and getattr(node.value, "id", None) not in ours
        ]
        assert bool(private) == (name == "_compat.py"), (name, private)
