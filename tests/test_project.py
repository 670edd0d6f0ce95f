"""The docs' examples run, and imports go one way."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

# Each may import only those before it.
LAYERS = """polypath_specs version extras kernels rounding machine graph bounds model options plugin
engine task search compile verification api testing data robustness report bench cli __main__
polypath_plugins""".split()  # noqa: SIM905


def layer_of(module):
    root, _, rest = module.partition(".")
    name = rest.partition(".")[0] if root == "polypath" else root
    return LAYERS.index(name if name in LAYERS else "report")  # the API reaches up to there


def test_imports_go_one_way():
    wrong = []
    for home in ("specs", "core", "plugins"):
        for path in (ROOT / home).glob("polypath*/**/*.py"):
            own = ".".join(path.relative_to(ROOT / home).with_suffix("").parts)
            if own == "polypath.__init__":  # it only names things, for import on first use
                continue
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                if isinstance(node, ast.ImportFrom):
                    names = [f"{node.module}.{alias.name}" for alias in node.names]
                for name in (name for name in names if name.startswith("polypath")):
                    if layer_of(name) > layer_of(own) or re.search(r"\._[a-zA-Z]", name):
                        wrong.append(f"{own} imports {name}")
    assert not wrong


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
        assert anchor in [re.sub(r"[^\w-]", "", own.lower().replace(" ", "-")) for own in headings]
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
