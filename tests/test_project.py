"""Imports go one way, plugins keep to the declared API, and the docs' examples run."""

import ast
import graphlib
import inspect
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import polypath
from support import ROOT

# Each may import only those before it.
LAYERS = """polypath_specs version extras kernels rounding machine graph bounds model lowering
options plugin engine task search compile verification api testing data robustness networks report
bench cli commands __main__ polypath_plugins""".split()  # noqa: SIM905

API_PAGE = (ROOT / "docs/api.md").read_text("utf-8")
# By public module, its section of that page.
SECTIONS = dict(re.findall(r"^## `(.*?)`\n(.*?)(?=^## |\Z)", API_PAGE, re.DOTALL | re.MULTILINE))


def module_name(path, home):
    return ".".join(path.relative_to(ROOT / home).with_suffix("").parts).removesuffix(".__init__")


TREES = {
    module_name(path, home): ast.parse(path.read_text("utf-8"))
    for home in ("specs", "core", "plugins")
    for path in (ROOT / home).glob("polypath*/**/*.py")
}


def imported_names(tree):
    """The dotted names of ours that a file imports anywhere, or reaches through a module."""
    names, modules = set(), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
            modules |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                names.add(name := f"{node.module}.{alias.name}")
                modules[alias.asname or alias.name] = name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and modules.get(ast.unparse(node.value)) in TREES:
            names.add(f"{modules[ast.unparse(node.value)]}.{node.attr}")
    return {name for name in names if name.startswith("polypath")}


def home_of(name):
    """The module that importing this name runs. `polypath` imports its names on first use."""
    module, _, member = name.rpartition(".")
    if name in TREES:
        return name
    if module == "polypath":
        return next((m for m, names in polypath._HOMES.items() if member in names.split()), module)
    return module


def layer_of(module):
    root, _, rest = module.partition(".")
    name = rest.partition(".")[0] if root == "polypath" else root
    return LAYERS.index(name if name in LAYERS else "report")  # the API reaches up to there


def test_imports_go_one_way():
    wrong = [
        f"{module} imports {name}"
        for module, tree in TREES.items()
        for name in imported_names(tree)
        if layer_of(name) > layer_of(module) or re.search(r"\._[a-zA-Z]", name)
    ]
    assert not wrong


def test_there_is_no_import_cycle():
    """Imports inside functions count too."""
    imports = {
        module: set(map(home_of, imported_names(tree))) - {module} for module, tree in TREES.items()
    }
    imports["polypath"] = {"polypath.version"}  # the others are only there for type checkers
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError lists the modules


def undeclared_names(tree):
    declared = {f"{module}.{name}" for module in SECTIONS for name in import_module(module).__all__}
    names = imported_names(tree) - declared - SECTIONS.keys()
    return sorted(name for name in names if not name.startswith("polypath_plugins."))


def test_plugins_import_only_declared_names():
    found = {
        str(path.relative_to(ROOT)): undeclared_names(ast.parse(path.read_text("utf-8")))
        for path in (ROOT / "plugins").rglob("*.py")
    }
    assert len(found) > 40
    assert not {path: names for path, names in found.items() if names}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from polypath.engine.task import Task", "polypath.engine.task.Task"),
        ("def f():\n from polypath.kernels import put", "polypath.kernels.put"),
        ("from polypath import rounding as r\nr.model_gamma", "polypath.rounding.model_gamma"),
        ("import polypath\npolypath.engine", "polypath.engine"),
        ("import polypath_specs", "polypath_specs"),
    ],
)
def test_an_undeclared_name_is_noticed(source, name):
    assert undeclared_names(ast.parse(source)) == [name]


def first_column(text):
    """The names in the first column of a page's tables."""
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return [name for cell in cells for name in re.findall(r"`(\w+)", cell)]


def has_member(cls, name):
    """On the class, or set on each instance."""
    is_set = re.search(rf"self\.{name}\b", inspect.getsource(cls))
    is_annotated = any(name in inspect.get_annotations(base) for base in cls.__mro__)
    return hasattr(cls, name) or is_annotated or is_set


@pytest.mark.parametrize("name", SECTIONS)
def test_the_api_page_lists_exactly_what_is_declared(name):
    module = import_module(name)
    names, *classes = SECTIONS[name].split("\n### ")
    assert sorted(first_column(names)) == sorted(module.__all__)
    assert all(hasattr(module, declared) for declared in module.__all__)
    for text in classes:
        cls = getattr(module, text.split("`")[1])
        assert not [member for member in first_column(text) if not has_member(cls, member)]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_examples_run_and_the_links_lead_somewhere(page, tmp_path):
    """Blocks run in order in an empty folder. A `toml` block that names its file is saved."""
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = (
            re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        )
        anchors = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings]
        assert anchor in anchors, f"{target}#{anchor}"
    if "import torch" in text or "polypath harden" in text:
        pytest.importorskip("torch")
    if "zonotope," in text:
        pytest.importorskip("polypath_zonotope")
    script, program = ["polypath examples"] * ("\npolypath examples" not in text), ""
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if kind == "sh":
            script.append(block)
        elif kind == "python":  # later blocks may use the names of earlier ones
            (tmp_path / f"block{len(script)}.py").write_text(program := program + block, "utf-8")
            script.append(f"python block{len(script)}.py")
        elif kind == "toml" and (named := re.match(r"# (\S+)\n", block)):
            (tmp_path / named[1]).write_text(block, "utf-8")
    pairs = zip(script, [*script[1:], ""], strict=True)
    lines = [
        line for line, then in pairs if not all(x.startswith("python block") for x in (line, then))
    ]
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }
    done = subprocess.run(
        ["bash", "-ec", "\n".join(lines)],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
