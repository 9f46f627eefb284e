"""Who may import what. The source is read, so an import inside a function counts too."""

import ast
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

import opwatch
import opwatch.plugin
from helpers.support import ROOT
from references.api import promises

PRIVATE_TORCH = "opwatch._torch"
PRIVATE_DEEPSPEED = "opwatch.engines.deepspeed"
PUBLIC = {f"opwatch.{name}" for name in opwatch.__all__}
PUBLIC |= {f"opwatch.plugin.{name}" for name in opwatch.plugin.__all__}
PLUGINS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["opwatch"]
MADE_BY_OPWATCH = {
    each.name
    for each in promises()
    if each.module == "opwatch.plugin" and isinstance(each.value, type) and not each.constructed
} - {"Finding"}
# Underscored, but Python's own: of named tuples, frames and multiprocessing.
NOT_TORCH = {"_asdict", "_fields", "_replace", "_getframe", "_identity", "_args", "_target"}
NOT_TORCH |= {"_current_frames"}  # of sys
NOT_TORCH |= {"_fields_", "_type_"}  # of ctypes
NOT_TORCH |= {"_slice_dict", "_key"}  # of torch_geometric
TRAINERS_OWN = {"_signature_columns"}
# Each imports only from earlier ones. The package's own names count as `testing`'s layer.
LAYERS = [
    "version text encoding patching _torch",
    "finding",
    "errors",
    "tensors files engines",
    "gpu discovery batches",
    "scan bus distributed",
    "events losses",
    "steps taps",
    "recovery bundle analysis",
    "hookspec",
    "hosting",
    "drivers config termination",
    "runtime",
    "changes",
    "monitor",
    "testing integrations plugin",
    "cli notebook",
    "__main__",
]


@dataclass
class Module:
    name: str
    nodes: list[ast.AST]
    imports: set[str]  # `from a import b` gives "a.b"


def read(name, source, is_package=False):
    nodes, imports = list(ast.walk(ast.parse(source))), set()
    package = name if is_package else name.rpartition(".")[0]
    for node in nodes:
        match node:
            case ast.Import():
                imports |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                origin = resolve_name("." * node.level + (node.module or ""), package)
                imports |= {f"{origin}.{alias.name}" for alias in node.names}
            case ast.Call(args=[ast.Constant(str(target)), *_]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    imports.add(target)
    return Module(name, nodes, imports)


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def is_private(name):
    return re.fullmatch(r"_\w*[^_]_?", name) is not None


def strings(module):
    constants = (node.value for node in module.nodes if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def attributes(module):
    """The names that it reads from objects that may be PyTorch's, which a trainer is not."""
    for node in module.nodes:
        match node:
            case ast.Attribute(value=ast.Name("self" | "cls" | "trainer")):
                pass
            case (
                ast.Attribute(attr=name)
                | ast.Call(
                    func=ast.Name("getattr" | "hasattr" | "setattr"),
                    args=[_, ast.Constant(str(name)), *_],
                )
            ):
                yield name


def defined(module):
    for node in module.nodes:
        match node:
            case (
                ast.Attribute(value=ast.Name("self" | "cls"), attr=name, ctx=ast.Store())
                | ast.Name(id=name, ctx=ast.Store())
                | ast.FunctionDef(name=name)
            ):
                yield name


def unit_of(name):
    """The core, or one plugin."""
    return ".".join(name.split(".")[: 2 if within(name, "opwatch_plugins") else 1])


MODULES = [
    read(
        ".".join(path.relative_to(ROOT / root).with_suffix("").parts).removesuffix(".__init__"),
        path.read_text(encoding="utf-8"),
        path.stem == "__init__",
    )
    for root in ("monitor", "plugins")
    for path in sorted((ROOT / root).rglob("*.py"))
]
OWN_NAMES = {
    (unit_of(m.name), n) for m in MODULES if not within(m.name, PRIVATE_TORCH) for n in defined(m)
}


def layer_of(name):
    """The place in `LAYERS` of the module or package of the core that `name` is in."""
    unit = name.split(".")[1]
    return next((at for at, layer in enumerate(LAYERS) if unit in layer.split()), None)


def the_core_imports_downwards(module):
    """Names that `opwatch` and `opwatch.plugin` load on first use are theirs to import."""
    if within(module.name, "opwatch") and module.name not in ("opwatch", "opwatch.plugin"):
        own = ".".join(module.name.split(".")[:2])
        for name in module.imports:
            if within(name, "opwatch") and not within(name, own):
                theirs = None if name == "opwatch" else layer_of(name)
                if (len(LAYERS) - 3 if theirs is None else theirs) >= layer_of(module.name):
                    yield name


def no_file_writes_anothers_private_field(module):
    own = set(defined(module))
    for node in () if within(module.name, PRIVATE_TORCH) else module.nodes:
        match node:
            case (
                ast.Attribute(attr=name, ctx=ast.Store() | ast.Del())
                | ast.Subscript(value=ast.Attribute(attr=name), ctx=ast.Store() | ast.Del())
                | ast.Call(func=ast.Name("setattr"), args=[_, ast.Constant(str(name)), *_])
            ) if is_private(name) and name not in own | TRAINERS_OWN:
                yield name


def the_core_knows_no_plugin(module):
    if within(module.name, "opwatch"):
        yield from (name for name in module.imports if within(name, "opwatch_plugins"))
        # These read events, of which `balance` and `tensor_stats` are named like their plugins.
        if not within(module.name, "opwatch.analysis") and module.name != "opwatch.config.default":
            yield from strings(module) & PLUGINS.keys()


def plugins_use_only_the_public_api(module):
    if within(module.name, "opwatch_plugins"):
        yield from (name for name in module.imports - PUBLIC if within(name, "opwatch"))


def plugins_construct_only_what_anyone_may(module):
    if within(module.name, "opwatch_plugins"):
        imported = {
            alias.asname or alias.name: alias.name
            for node in module.nodes
            if isinstance(node, ast.ImportFrom) and node.module == "opwatch.plugin"
            for alias in node.names
        }
        for node in module.nodes:
            made = [node.func] if isinstance(node, ast.Call) else getattr(node, "bases", [])
            names = {imported.get(each.id) for each in made if isinstance(each, ast.Name)}
            allowed = {"WarningEvent"} if isinstance(node, ast.ClassDef) else set()
            yield from names & MADE_BY_OPWATCH - allowed


def plugins_do_not_import_each_other(module):
    if within(module.name, "opwatch_plugins"):
        others = {name for name in module.imports if not within(name, unit_of(module.name))}
        yield from (name for name in others if within(name, "opwatch_plugins"))


def analysis_imports_no_torch(module):
    if within(module.name, "opwatch.analysis"):
        yield from (name for name in module.imports if within(name, "torch", "cupy"))


def only_analysis_imports_duckdb(module):
    if not within(module.name, "opwatch.analysis"):
        yield from (name for name in module.imports if within(name, "duckdb"))


def private_torch_stays_in_one_package(module):
    """An underscored name that its user does not define is PyTorch's, or the core's in a plugin."""
    if not within(module.name, PRIVATE_TORCH, PRIVATE_DEEPSPEED):
        of_torch = (name for name in module.imports if within(name, "torch"))
        yield from (name for name in of_torch if any(map(is_private, name.split("."))))
        foreign = {n for n in attributes(module) if (unit_of(module.name), n) not in OWN_NAMES}
        yield from filter(is_private, foreign - NOT_TORCH)


# Each rule, with code that breaks it.
BREACHES = [
    (the_core_imports_downwards, "opwatch.bus.a", "from opwatch.steps.step import Step"),
    (the_core_imports_downwards, "opwatch.gpu.a", "if TYPE_CHECKING:\n import opwatch.runtime"),
    (the_core_imports_downwards, "opwatch.taps.a", "from opwatch import Monitor"),
    (no_file_writes_anothers_private_field, "opwatch.a", "step._undo = True"),
    (no_file_writes_anothers_private_field, "opwatch.a", "step._seen[key] |= 1"),
    (the_core_knows_no_plugin, "opwatch.a", "def f():\n import opwatch_plugins.dump"),
    (the_core_knows_no_plugin, "opwatch.a", "import_module('opwatch_plugins.dump')"),
    (the_core_knows_no_plugin, "opwatch.a", "plugins['nan_check']"),
    (plugins_use_only_the_public_api, "opwatch_plugins.dump.a", "from opwatch import bus"),
    (plugins_use_only_the_public_api, "opwatch_plugins.dump.a", "import opwatch.bus.op"),
    (
        plugins_construct_only_what_anyone_may,
        "opwatch_plugins.dump.a",
        "from opwatch.plugin import Rows, Tally as T\nRows([T()])",
    ),
    (plugins_do_not_import_each_other, "opwatch_plugins.dump.a", "from ..balance import codec"),
    (analysis_imports_no_torch, "opwatch.analysis.a", "from torch import nn"),
    (only_analysis_imports_duckdb, "opwatch.cli.a", "import duckdb"),
    (private_torch_stays_in_one_package, "opwatch.a", "from torch.utils import _pytree"),
    (private_torch_stays_in_one_package, "opwatch.a", "torch._C.anything()"),
    (private_torch_stays_in_one_package, "opwatch.a", "getattr(tensor, '_version')"),
    (private_torch_stays_in_one_package, "opwatch_plugins.dump.a", "context._tracker"),
]


@pytest.mark.parametrize("rule", list(dict.fromkeys(rule for rule, *_ in BREACHES)))
def test_the_source_keeps(rule):
    assert [(module.name, breach) for module in MODULES for breach in rule(module)] == []


@pytest.mark.parametrize(("rule", "name", "source"), BREACHES)
def test_a_breach_is_noticed(rule, name, source):
    assert len(list(rule(read(name, source)))) == 1


def test_no_modules_import_each_other_in_a_circle():
    names = {module.name for module in MODULES}
    graph = {
        module.name: {n if n in names else n.rpartition(".")[0] for n in module.imports} & names
        for module in MODULES
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(names)


def test_every_plugin_package_loads_through_an_entry_point():
    packages = {unit_of(m.name) for m in MODULES if m.name.startswith("opwatch_plugins.")}
    assert packages == {target.partition(":")[0] for target in PLUGINS.values()}


def test_analysis_does_not_reach_torch_through_other_modules():
    names = ", ".join(m.name for m in MODULES if within(m.name, "opwatch.analysis"))
    script = f"import sys, opwatch.cli, {names}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "duckdb" in loaded
    assert [name for name in loaded if within(name, "torch", "cupy", "opwatch_plugins")] == []
