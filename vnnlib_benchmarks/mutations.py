"""Show that the tests can fail: python vnnlib_benchmarks/mutations.py

Each fault is planted in a copy of the source, and the tests named beside it must catch it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
CORE, PLUGINS, SPECS = "core/polypath/", "plugins/polypath_plugins/", "specs/polypath_specs/"


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    tests: str  # for pytest's -k


FAULTS = [
    Fault(
        "a lower slope above 1",
        CORE + "graph/activations/relu.py",
        "np.rint(self.slope)",
        "np.rint(self.slope) * 1.01",
        "domains_are_sound",
    ),
    Fault(
        "a chord that is too low",
        CORE + "graph/activations/relu.py",
        "offset *= 1 +",
        "offset *= 1 -",
        "test_rounding",
    ),
    Fault(
        "the wrong line for a sign",
        CORE + "graph/activations/line_family.py",
        "positive * p + negative * q",
        "positive * q + negative * p",
        "domains_are_sound",
    ),
    Fault(
        "no error term in the backward walk",
        CORE + "bounds/backward.py",
        "self.constant - self.error",
        "self.constant",
        "test_rounding",
    ),
    Fault(
        "no error term in the forward sweep",
        CORE + "bounds/affine.py",
        "radius += error",
        "pass",
        "test_rounding",
    ),
    Fault(
        "no error term in a box's minimum",
        CORE + "bounds/region.py",
        "return radius + factor *",
        "return radius - factor *",
        "test_rounding",
    ),
    Fault(
        "no error term in condensing",
        CORE + "bounds/fold_backward.py",
        "walk.constant, walk.error",
        "walk.constant, 0 * walk.error",
        "test_rounding",
    ),
    Fault(
        "no error term in folding",
        CORE + "model/expressions.py",
        "x.error + y.error + error",
        "x.error + y.error",
        "test_rounding",
    ),
    Fault(
        "no dip between a curve's samples",
        CORE + "graph/activations/curve.py",
        "np.minimum(g.min(1), dip.min(1))",
        "g.min(1)",
        "lines_enclose",
    ),
    Fault(
        "no float32 rounding",
        CORE + "model/lowering.py",
        "if builder.rounding and",
        "if False and",
        "float32",
    ),
    Fault(
        "no guard on an undefined value",
        CORE + "model/node_store.py",
        "if self._guards:",
        "if False:",
        "cannot_be_hidden",
    ),
    Fault(
        "a bias outside its fused sum",
        CORE + "model/lowering.py",
        "fusions.roundings_before(node)",
        "0",
        "fused_patterns",
    ),
    Fault(
        "exact weights in Resize",
        PLUGINS + "lowerings/resize.py",
        "if x.builder.rounding:",
        "if False:",
        "long_resize",
    ),
    Fault(
        "a curve's error without its scale",
        CORE + "model/tensor.py",
        "x.error + scale)",
        "x.error + min(scale, 1))",
        "registered_activations",
    ),
    Fault(
        "slopes from half a period",
        CORE + "graph/activations/curve.py",
        "np.where(wide, self.period, upper)",
        "np.where(wide, self.period / 4, upper)",
        "derivative_bounds",
    ),
    Fault(
        "a decimal rounded inwards",
        SPECS + "normal_form.py",
        "np.nextafter(limit, np.inf)",
        "limit",
        "round_outwards",
    ),
    Fault(
        "a dropped disjunct",
        SPECS + "normal_form.py",
        "for part in choice.parts:",
        "for part in choice.parts[1:]:",
        "test_parser",
    ),
    Fault(
        "a tie taken for a proof",
        PLUGINS + "solvers/exact.py",
        "(strict and bound == limit)",
        "bound == limit",
        "tells_a_tie",
    ),
    Fault(
        "a split's sign",
        PLUGINS + "branch/phases.py",
        "(column, sign, sign * point",
        "(column, -sign, -sign * point",
        "test_stages",
    ),
    Fault(
        "a box clipped too far",
        CORE + "bounds/region.py",
        "room[..., None] /",
        "0.9 * room[..., None] /",
        "test_rounding",
    ),
    Fault(
        "neurons clipped too far",
        PLUGINS + "branch/neuron_clip.py",
        "rest - spread",
        "rest - 0.9 * spread",
        "true_maximum",
    ),
    Fault(
        "half of each box forgotten",
        PLUGINS + "branch/input_split.py",
        "= middle[::2], middle[1::2]",
        "= lower[rows[::2], axis[::2]], middle[1::2]",
        "test_stages",
    ),
    Fault(
        "the best leaf for the worst",
        PLUGINS + "branch/hidden_split.py",
        "return self.floor.reshape(2, -1)",
        "return np.maximum(self.floor, 0.9 * self.floor + 0.05).reshape(2, -1)",
        "true_range",
    ),
    Fault(
        "a worker's leftovers lost",
        CORE + "search/team.py",
        "self.search.receive(report.given)",
        "pass",
        "cut_short",
    ),
    Fault(
        "a stuck sub-problem forgotten",
        CORE + "search/loop.py",
        "sorted(self.stuck), int",
        "[], int",
        "test_engine",
    ),
    Fault(
        "a stored sub-problem that loses its changes",
        CORE + "search/subproblems.py",
        "(array != base).any(0)",
        "(array != base).all(0)",
        "test_engine",
    ),
    Fault(
        "bounds that close the disjuncts of another box",
        CORE + "engine/evidence.py",
        "self.boxes[rows] == table.box[disjuncts]",
        "True",
        "test_engine",
    ),
    Fault(
        "no error term for generators",
        CORE + "bounds/zonotope.py",
        "lost = relative * held.spread +",
        "lost =",
        "test_generators",
    ),
    Fault(
        "a patch that does not widen",
        CORE + "graph/patches.py",
        "self.tile_of[reached], len(tiles)).tolist()",
        "self.tile_of[reached], len(tiles)).tolist()[1:]",
        "test_generators",
    ),
    Fault(
        "no error term for folded weights",
        CORE + "bounds/fold_forward.py",
        "held.rest.radius[0] + lost +",
        "held.rest.radius[0] +",
        "test_large",
    ),
    Fault(
        "blocks that are put off for ever",
        CORE + "bounds/fold_forward.py",
        "return self.left_out != self.done",
        "return False",
        "test_large",
    ),
    Fault(
        "a fixed line's gap at one end only",
        CORE + "bounds/fixed_lines.py",
        "np.maximum(-slope * lower",
        "np.minimum(-slope * lower",
        "test_large",
    ),
    Fault(
        "a middle line without its distance",
        CORE + "bounds/tighten.py",
        "errors[index] + half *",
        "errors[index] + 0 *",
        "test_large",
    ),
    Fault(
        "a false counterexample taken for a proof",
        PLUGINS + "branch/two_level.py",
        "return not len(self.subtask.open)",
        "return self.subtask.decided",
        "test_large",
    ),
    Fault(
        "an LP's reduced costs ignored",
        PLUGINS + "solvers/encoding.py",
        "reduced > 0, self.lower, self.upper",
        "reduced > 0, self.upper, self.lower",
        "test_stages",
    ),
    Fault(
        "a ball's price without its radius",
        CORE + "bounds/ball.py",
        "price * (spent - whole)",
        "price * spent",
        "test_balls",
    ),
    Fault(
        "a ball that cuts too much of a box",
        CORE + "bounds/ball.py",
        "whole - total + apart,",
        "whole - total,",
        "test_balls",
    ),
    Fault(
        "a gradient without its spread",
        CORE + "robustness/fast_lip.py",
        "+ size * spread",
        "",
        "test_balls",
    ),
    Fault(
        "open rivals counted as cleared",
        CORE + "robustness/bracket.py",
        "np.delete(rivals, task.open)",
        "rivals",
        "test_robustness",
    ),
    Fault(
        "no replay",
        CORE + "compile/witness.py",
        "if is_witness(",
        "if True or is_witness(",
        "as_written",
    ),
]


def catches(fault: Fault) -> str:
    """The first test that fails."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("core", "plugins", "specs", "tests", "vnnlib_benchmarks", "docs"):
            shutil.copytree(ROOT / name, Path(folder, name))
        for file in (ROOT / "pyproject.toml", *ROOT.glob("*.md")):
            shutil.copy(file, folder)
        path = Path(folder, fault.file)
        if fault.right not in (text := path.read_text("utf-8")):
            raise SystemExit(f"{fault.file} no longer holds {fault.right!r}")
        path.write_text(text.replace(fault.right, fault.wrong), "utf-8")
        roots = os.pathsep.join(str(Path(folder, name)) for name in ("core", "plugins", "specs"))
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", "-k", fault.tests]
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": roots},
            capture_output=True,
            text=True,
        )
    if done.returncode > 1 or "during collection" in done.stdout:
        raise SystemExit(f"the tests did not run:\n{done.stdout}")
    failed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("FAILED")]
    return failed[0].partition("[")[0] if failed else ""


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        caught = list(pool.map(catches, FAULTS))
    for fault, test in zip(FAULTS, caught, strict=True):
        print(f"{fault.name:<48}{test or 'NOT CAUGHT'}")
    sys.exit(not all(caught))
