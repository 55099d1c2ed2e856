"""The rules of docs/architecture.md, read from the source."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "jaxpg"
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
    if path != SOURCE / "__init__.py"  # which only gathers the public names
}
# Each may import its own part, and those in earlier rows.
LAYERS = [
    "checks collectives env_ids masks sizes streams",
    "options distributions",
    "envs models",
    "backends",
    "objectives returns rollout",
    "recurrence",
    "gradient normalization",
    "algorithms games",
    "presets",
    "bench runs sweeps",
    "cli",
    "__main__",
]
LEVELS = {part: level for level, row in enumerate(LAYERS) for part in row.split()}


def imports(module):
    """Those inside functions and under TYPE_CHECKING too. The package itself is ""."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.partition(".")[0] == "jaxpg":
                    name = name.partition(".")[2]
                    yield name if name in FILES else name.rpartition(".")[0]


GRAPH = {module: set(imports(module)) for module in FILES}


def part_of(module):
    return module.partition(".")[0]


def test_no_module_goes_through_the_packages_lazy_names():
    assert not [module for module, used in GRAPH.items() if "" in used]


def test_imports_have_no_circle():
    order = list(graphlib.TopologicalSorter(GRAPH).static_order())
    assert order.index("backends.reference") < order.index("rollout")


def test_imports_follow_the_layers():
    pairs = {(part_of(module), part_of(x)) for module, used in GRAPH.items() for x in used}
    assert not [(a, b) for a, b in pairs if a != b and LEVELS[a] <= LEVELS[b]]


def test_the_maths_and_the_reference_know_no_particular_back_end():
    users = {module for module, used in GRAPH.items() if re.search(r"\.(xla|cpu|gpu)\b", str(used))}
    assert {x for x in users if not re.match(r"backends\.(xla|cpu|gpu)", x)} == {"backends.choice"}


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\.platform\b|default_backend|device_kind|compute_capability|[io][sn]_cpu", "backends."),
        (r"\.eqns\b|\.primitive\b|\.invars\b|eval_jaxpr|jaxpr_as_fun", "backends.lanes.program"),
        (r"(from|import) gymnax", "envs.gymnax."),
    ],
    ids=["the kind of device", "the inside of a jaxpr", "gymnax"],
)
def test_only_one_place_knows(pattern, home):
    knowing = [name for name, path in FILES.items() if re.search(pattern, path.read_text("utf-8"))]
    assert knowing
    assert not [name for name in knowing if not name.startswith(home)]
