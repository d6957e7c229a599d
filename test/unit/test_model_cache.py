"""The cache of converted models: what invalidates an entry, and what does not."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

import spidermesh_ros
from spidermesh_ros import DEFAULT_MODEL
from spidermesh_ros.inference.backends import onnxruntime_backend, openvino_backend
from spidermesh_ros.inference.backends.cache import (
    compute_code_checksum,
    describe_graph,
    list_graph_sources,
    load_or_convert_model,
)
from spidermesh_ros.models.model_file import UNIT_RANGE, ModelFile

PACKAGE = Path(spidermesh_ros.__file__).parent
SOURCE = '''"""Module."""
class Gate:
    """Class."""
    def forward(self, x):
        """Method."""
        return x * 2  # comment
'''
# The hashed modules import these, but not for anything that shapes a graph.
UNHASHED_IMPORTS = ("classes", "errors", "models/checkpoints", "sensors/thermal", "utils/")


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("# comment", "# edited\n\n        # extended", True),
        ("Module.", "Edited.", True),
        ("Class.", "Edited.", True),
        ('        """Method."""\n', "", True),
        ("x * 2", "(x\n*2)", True),
        ("x * 2", "x * 3", False),
        ("x * 2", "x + 2", False),
    ],
)
def test_only_code_edits_change_the_checksum(old, new, is_equal, tmp_path):
    (before := tmp_path / "before.py").write_text(SOURCE)
    (after := tmp_path / "after.py").write_text(SOURCE.replace(old, new))
    assert before.read_text() != after.read_text()
    assert (compute_code_checksum(before) == compute_code_checksum(after)) == is_equal


def test_every_module_that_the_graph_imports_is_hashed():
    sources = list_graph_sources(onnxruntime_backend.CONVERTERS)
    imported = {
        node.module.removeprefix("spidermesh_ros.").replace(".", "/")
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("spidermesh_ros.")
    }
    required = {
        PACKAGE / f"{name}.py" for name in imported if not name.startswith(UNHASHED_IMPORTS)
    }
    assert PACKAGE / "inference/optimization/graph.py" in required
    assert required <= {*sources}


def test_description_changes_with_the_graph_but_not_with_other_metadata():
    def describe(file, head="main", converters=openvino_backend.CONVERTERS, **fields):
        return describe_graph(file, file.spec.replace_fields(**fields), head, converters)

    file = ModelFile.open(DEFAULT_MODEL)
    descriptions = [
        describe(file),
        describe(replace(file, weights_sha256="0")),
        describe(file, head="auxiliary"),
        describe(file, converters=onnxruntime_backend.CONVERTERS),
        describe(file, architecture="mmfanet"),
        describe(file, options={}),
        describe(file, input_size=(96, 128)),
        describe(file, normalization=UNIT_RANGE),
        describe(file, classes=file.spec.classes[:3]),
        describe(file, thermal=None),
    ]
    assert len(set(descriptions)) == len(descriptions)
    assert describe(file, scores={}, terms="", training={}) == descriptions[0]


def test_entry_is_converted_again_only_if_it_is_damaged_or_rejected(tmp_path, monkeypatch):
    def convert(directory):
        conversions.append(directory)
        (directory / "engine").write_text(version)

    def load(directory):
        if (directory / "engine").read_text() != version:
            raise RuntimeError("built by another version")
        return len(conversions)

    def count_conversions():
        return load_or_convert_model("runtime", "model", convert, load, in_subprocess=False)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    conversions, version = [], "10"
    assert (count_conversions(), count_conversions()) == (1, 1)
    version = "11"
    assert (count_conversions(), count_conversions()) == (2, 2)
    (checksum,) = tmp_path.rglob("checksum")
    checksum.write_text("damaged")
    assert (count_conversions(), count_conversions()) == (3, 3)
