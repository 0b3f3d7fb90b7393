import enum
import inspect
import re

import pytest

import ctrnn
import discrete
from tests.processes import ROOT


@pytest.mark.parametrize("package", [ctrnn, discrete], ids=lambda package: package.__name__)
def test_reference_lists_exactly_the_public_names(package):
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    section = page.split(f"## {package.__name__}\n")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| ([^|]+)", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(package.__all__)
    assert all(getattr(package, name).__doc__ for name in package.__all__)


def list_public_callables():
    """Return the exported functions and classes, but for results, and the methods that the manual shows."""
    manual = "".join(
        page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    callables = {}
    for package in ctrnn, discrete:
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            is_constructed = f"{path}(" in manual and not isinstance(value, enum.EnumType)
            if not inspect.isclass(value) or is_constructed:
                callables[path] = value
            for member_name, member in vars(value).items() if inspect.isclass(value) else ():
                is_shown = re.search(rf"[.`]{member_name}[(`]", manual) and not member_name.startswith("_")
                if is_shown and (inspect.isfunction(member) or isinstance(member, classmethod)):
                    callables[f"{path}.{member_name}"] = getattr(value, member_name)
    return callables


@pytest.mark.parametrize("path", sorted(PUBLIC_CALLABLES := list_public_callables()))
def test_docstring_documents_every_argument_and_the_result(path):
    value = PUBLIC_CALLABLES[path]
    docstring, signature = inspect.getdoc(value), inspect.signature(value)
    documented = set(re.findall(r"^ +\**(\w+):", docstring.partition("Args:")[2], re.MULTILINE))
    assert not signature.parameters.keys() - {"self"} - documented
    assert inspect.isclass(value) or signature.return_annotation is None or "Returns:" in docstring
