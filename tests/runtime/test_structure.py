"""Rules for the source that import-linter cannot hold."""

import ast
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

TREES = {path: ast.parse(path.read_text()) for path in ROOT.glob("runtime/**/*.py")}


def test_each_class_name_is_used_once():
    trees = (tree for path, tree in TREES.items() if "devbroker" not in path.parts)
    names = Counter(node.name for tree in trees for node in tree.body if type(node) is ast.ClassDef)
    assert [name for name, count in names.items() if count > 1] == []


def test_whatever_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    declared = {
        canonicalize_name(Requirement(line).name) for line in project["dependencies"] + extras
    }
    imported = set()
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    undeclared = {
        name
        for name in imported - sys.stdlib_module_names
        if not declared & set(map(canonicalize_name, providers.get(name, ())))
    }
    # Each of these comes, at a version that only it can choose, with a declared package.
    assert undeclared <= {"botocore", "mypy_boto3_s3", "pydantic_core"}
