"""A run's key changes with all that can change its numbers, and with little else."""

import ast
import copy
import importlib
import linecache
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tiny_jobs import job, lorenz

from relalign._runtime.engine.keys import job_keys, job_settings
from relalign._runtime.fingerprint import fingerprint, library_versions
from relalign._runtime.notebooks import PACKAGE
from relalign._runtime.results import basis
from relalign.grid import train
from relalign.models import BUILT_IN

CELL = '''
import math
GAIN, LOSS = 2.0, 3.0
def squash(x, floor=-1, *rest, scale=2, **more):
    """A docstring."""
    try:
        y = x / floor  # a comment
    except ZeroDivisionError:
        y = ~floor
    for i in range(4):
        if x in (1, 5) and y is None or not i < scale:
            continue
        x, y = y ** 2, [v - i for v in rest if v >= 0][1:3]
        while x > 7:
            x //= 3
            break
    return (x if x == y else -y), f"{x!r:>4}", {"a": math.sin(y), **more}, (lambda u: u * GAIN + i)(LOSS)
class Encoder:
    SIZE = 4
    @property
    def width(self):
        return 2 * self.SIZE
    @staticmethod
    def forward(x, c):
        return squash(x.tanh(), scale=3 * c.width)
'''
KINDS = [
    [ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Pow, ast.MatMult],
    [ast.In, ast.NotIn, ast.Is, ast.IsNot, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq],
    [ast.And, ast.Or],
    [ast.USub, ast.Invert, ast.Not],
    [ast.Break, ast.Continue, ast.Pass],
]
NAMES = {"x": "y", "y": "x", "GAIN": "LOSS", "LOSS": "GAIN", "ZeroDivisionError": "TypeError", "range": "iter"}


def variants(node):
    """Small changes of one node of a syntax tree, each with another meaning."""
    yield from (other() for kinds in KINDS if type(node) in kinds for other in kinds if other is not type(node))
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield from (ast.Constant(node.value + step) for step in (1, 0.5, 1000))
    if isinstance(node, ast.Name) and node.id in NAMES and isinstance(node.ctx, ast.Load):
        yield ast.Name(NAMES[node.id], node.ctx)
    if isinstance(node, ast.Attribute):
        yield ast.Attribute(node.value, "cos", node.ctx)
    if isinstance(node, ast.BinOp):
        yield ast.BinOp(node.right, node.op, node.left)
    if isinstance(node, ast.keyword) and node.arg:
        yield ast.keyword("floor", node.value)
    if isinstance(node, ast.FormattedValue):
        yield ast.FormattedValue(node.value, ord("s"), node.format_spec)
    if isinstance(node, ast.Tuple) and isinstance(node.ctx, ast.Load) and len(node.elts) > 2:
        yield ast.List(node.elts, node.ctx)


def mutations(source):
    tree = ast.parse(source)
    for parent in list(ast.walk(tree)):
        for name, value in ast.iter_fields(parent):
            for i, node in enumerate(value) if isinstance(value, list) else [(None, value)]:
                for other in variants(node):
                    setattr(parent, name, other if i is None else [*value[:i], other, *value[i + 1 :]])
                    yield ast.unparse(ast.fix_missing_locations(copy.copy(tree)))
                    setattr(parent, name, value)


def from_cell(source, has_source=True):
    names, file = {"__name__": "__main__"}, "<cell>" if has_source else "<nowhere>"
    linecache.cache["<cell>"] = len(source), None, source.splitlines(keepends=True), "<cell>"
    exec(compile(source, file, "exec"), names)
    return fingerprint(names["Encoder"])


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.slow
def test_every_small_mutation_of_a_cell_changes_the_hash(has_source):
    original, edits = from_cell(ast.unparse(ast.parse(CELL)), has_source), list(mutations(CELL))
    assert len(edits) > 150 and [edit for edit in edits if from_cell(edit, has_source) == original] == []


def test_comments_docstrings_and_local_names_do_not():
    edited = CELL.replace("a comment", "x").replace("A docstring", "y").replace("v - i for v in", "w - i for w in")
    assert from_cell("\n\n" + edited.replace("if v >=", "if w >=")) == from_cell(CELL)


def test_lambdas_on_one_line_are_told_apart():
    both = "a, b = (lambda x: 2 * x), (lambda x: lambda y: x + y)\n"
    assert from_cell(both + "Encoder = a") == from_cell("Encoder = lambda x: 2 * x")
    assert from_cell(both + "Encoder = b") == from_cell("Encoder = lambda x: lambda y: x + y")
    assert from_cell(both + "Encoder = b(1)") != from_cell(both + "Encoder = b")


def test_a_file_edited_after_its_import_does_not_stand_for_the_loaded_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_later.py").write_text("def Encoder(x):\n    return 2 * x\n")
    loaded = importlib.import_module("edited_later").Encoder
    (tmp_path / "edited_later.py").write_text(edited := "def Encoder(x):\n    return 3 * x\n")
    assert fingerprint(loaded) != from_cell(edited)


@pytest.mark.parametrize("folder", ["my-packages", "site-packages"])
def test_a_change_to_own_code_or_to_a_library_without_a_version_is_seen(tmp_path, monkeypatch, folder):
    (tmp_path / folder).mkdir()
    monkeypatch.syspath_prepend(tmp_path / folder)
    seen = []
    for body in ("x", "2 * x"):
        (tmp_path / folder / "unversioned.py").write_text(f"def f(x):\n    return {body}\n")
        monkeypatch.delitem(sys.modules, "unversioned", raising=False)
        linecache.checkcache()
        function = importlib.import_module("unversioned").f
        seen.append([fingerprint(function), library_versions(function)])
    assert seen[0] != seen[1]


def test_a_cell_run_statement_by_statement_has_the_same_key():
    """IPython compiles that way, and Python then calls an imported module's functions with other bytecode."""
    names = {"__name__": "__main__"}
    linecache.cache["<live>"] = len(CELL), None, CELL.splitlines(keepends=True), "<live>"
    for statement in ast.parse(CELL).body:
        exec(compile(ast.Module([statement], []), "<live>", "exec"), names)
    assert fingerprint(names["Encoder"]) == from_cell(CELL)


def test_a_fingerprint_is_the_same_on_every_python():
    assert from_cell(CELL) == "63f49717fcfbbc3788516696f155afa5"


@pytest.mark.parametrize(
    "value",
    [
        "__import__('random').Random(N)",
        "__import__('pandas').DataFrame({'name': [f'channel {N}'], 'gain': [1.5]})",
        "__import__('torch').eye(N).to_sparse()",
        "__import__('torch').nn.Dropout(N / 10)",
        "__import__('torch').full((1,), N).add",
        "__import__('torch').vmap(lambda x, gain=N: gain * x)",
        "__import__('torch').no_grad()(lambda x, gain=N: gain * x)",
        "__import__('functools').wraps(abs)(lambda x, gain=N: gain * x)",
        "__import__('numpy').random.default_rng(N)",
        "__import__('torch').jit.CompilationUnit(f'def f(x):\\n  return {N} * x\\n').f",
        "[(0, 1), [0, 1]][N - 1]",
    ],
)
def test_a_global_object_is_hashed_by_its_value(value):
    one, again, two = (from_cell(f"N = {N}; X = {value}; Encoder = lambda: X") for N in (1, 1, 2))
    assert one == again != two


@pytest.mark.parametrize(
    "cell",
    [
        "import my_helpers\ndef Encoder(x):\n    return my_helpers.f(x)",
        "import my_helpers\ndef Encoder(x, name):\n    return getattr(my_helpers, name)(x)",
        "def Encoder(x):\n    import my_helpers\n    return my_helpers.f(x)",
        "def Encoder(x):\n    from my_helpers import f\n    return f(x)",
    ],
)
def test_an_edited_helper_module_changes_the_key(tmp_path, monkeypatch, cell):
    monkeypatch.syspath_prepend(tmp_path)
    prints = []
    for body in ("x", "2 * x"):
        (tmp_path / "my_helpers.py").write_text(f"def f(x):\n    return {body}\n")
        monkeypatch.delitem(sys.modules, "my_helpers", raising=False)
        prints.append(from_cell(cell))
    assert prints[0] != prints[1]


def test_every_setting_and_the_data_are_in_the_key_but_not_the_anchors():
    base, data = job(), lorenz()
    numbers = {k: v for k, v in job_settings(base).items() if type(v) in (int, float) and k != "anchors"}
    jobs = [base, job("gru"), job(loss=lambda *_: 0), job(error=lambda *_: 0)]
    jobs += [replace(base, data=replace(data, **{s: -getattr(data, s)})) for s in ("train", "val", "test", "mean")]
    jobs += [replace(base, config=replace(base.config, own={"beta": beta})) for beta in (1, 2)]
    for name, value in numbers.items():
        change = {name: value + 1}
        jobs.append(replace(base, **change if name in vars(base) else {"config": replace(base.config, **change)}))
    keys = job_keys(jobs, "cpu") + job_keys([base], "cuda")
    assert len(set(keys)) == len(keys) > 25
    assert job_keys([job(anchors=3)], "cpu") == keys[:1]


PRINT_KEYS = """
import sys
sys.path.insert(0, sys.argv[1])
from test_keys import *

job_keys([job()], "cuda")
assert "numba" not in sys.modules, "a GPU must do without Numba"
print(PACKAGE.parent.name, basis.lib_fingerprint(), *job_keys([*map(job, BUILT_IN)], "cpu"))
"""


@pytest.mark.slow
def test_keys_are_the_same_in_another_process_and_in_a_clone_with_a_renamed_variable(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "relalign", ignore=shutil.ignore_patterns("*.nb?"))
    loop_file = tmp_path / "relalign" / "training.py"
    source, edits = re.subn(r"\bsteps_taken\b", "steps_done", loop_file.read_text())
    loop_file.write_text(source)
    assert edits

    printed = subprocess.check_output(
        [sys.executable, "-c", PRINT_KEYS, tmp_path], cwd=Path(__file__).parent, text=True
    )
    train([job(name) for name in BUILT_IN])  # using the code must not change its hash
    library, keys = basis.lib_fingerprint.__wrapped__(), job_keys([*map(job, BUILT_IN)], "cpu")
    assert printed.split() == [tmp_path.name, library, *keys]
