import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_imports_point_down_the_layers_of_the_architecture_page():
    table = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## Modules")[1].split("##")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")]
    depth = {module: i for i, row in enumerate(rows) for module in re.findall(r"`(\w+)`", row)}
    package = ROOT / "lib" / "relalign"
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        if not own.startswith("__"):
            found = re.findall(r"(?m)^ *from relalign(?:\.(\w+)| import ([\w, ]+))", path.read_text(encoding="utf-8"))
            for module in {name for single, several in found for name in (single or several).split(", ")}:
                assert depth[module] >= depth[own], f"{own} imports {module}"
