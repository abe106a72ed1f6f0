"""A Sphinx extension that lays out the reference, and checks that no public name is missing.

It only writes directives. Their text comes from the doc comments, through Doxygen and Breathe for
C++ and through autodoc for Python.
"""

import ast
import importlib
import inspect
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

from manual import ROOT, toctree, write
from sphinx.ext.autodoc.mock import mock
from sphinx.util import logging

# The folders of the installed headers, by the CMake target that brings them.
LIBRARIES = {"torch": "torch_adapter", "engine": "engine", "mpi": "mpi"}
MODULES = ["spikeguard", "spikeguard.lightning", "spikeguard.transformers"]
# The typed dictionaries that describe keyword options. They are in no module's __all__.
OPTIONS = "spikeguard._options"

# Pairs of a language's domain and a name that the reference must hold.
public_names = set()


def heading(text, line="="):
    return f"{text}\n{line * len(text)}\n\n"


def contents(pages):
    return ".. toctree::\n   :hidden:\n\n" + "".join(f"   {page}\n" for page in pages) + "\n"


def headers_of(library):
    return sorted((ROOT / LIBRARIES[library] / "include/spikeguard").glob("*.hpp"))


def types_in(header):
    """Read without Doxygen, so that the check notices a type which Doxygen passes over."""
    blocks = re.split(r"(?m)^namespace ", header.read_text("utf-8"))
    code = "".join(block for block in blocks if block.startswith("spikeguard {"))
    return re.findall(r"(?m)^(?:class|struct|enum class|using) (\w+)\s", code)


def run_doxygen(xml):
    headers = " ".join(f'"{header}"' for each in LIBRARIES for header in headers_of(each))
    settings = (Path(__file__).parent / "Doxyfile").read_text()
    settings += f'INPUT = {headers}\nOUTPUT_DIRECTORY = "{xml.parent}"\n'
    subprocess.run(["doxygen", "-"], input=settings, text=True, check=True)


def cpp_declarations(xml):
    """The header, line, name and Breathe directive of all that is directly in the namespace."""

    def place(element):
        location = element.find("location")
        return Path(location.get("file")).name, int(location.get("line"))

    def note_members(scope):
        for member in scope.iterfind(".//memberdef[@prot='public']"):
            if member.get("kind") != "friend":
                name = f"{scope.findtext('compoundname')}::{member.findtext('name')}"
                public_names.add(("cpp", name))
                values = member.iterfind("enumvalue/name")
                public_names.update(("cpp", f"{name}::{value.text}") for value in values)

    namespace = ElementTree.parse(xml / "namespacespikeguard.xml").find("compounddef")
    note_members(namespace)
    for inner in namespace.iterfind("innerclass"):
        scope = ElementTree.parse(xml / f"{inner.get('refid')}.xml").find("compounddef")
        note_members(scope)
        options = "\n   :members:\n   :undoc-members:"
        yield *place(scope), inner.text, f"doxygen{scope.get('kind')}:: {inner.text}{options}"
    for member in namespace.iterfind(".//memberdef"):
        name, kind = f"spikeguard::{member.findtext('name')}", member.get("kind")
        arguments = member.findtext("argsstring") if kind == "function" else ""
        yield *place(member), name, f"doxygen{kind}:: {name}{arguments}"


def write_cpp(folder, xml):
    declarations = sorted(cpp_declarations(xml))
    index, pages = heading("C++ reference"), []
    index += "All names are in the namespace `spikeguard`. The headers are listed by the CMake "
    index += "target that you link for them.\n\n"
    for library in LIBRARIES:
        index += heading(f"Target spikeguard::{library}", "-") + ".. list-table::\n\n"
        for header in headers_of(library):
            public_names.update(("cpp", f"spikeguard::{name}") for name in types_in(header))
            directives = {}
            for file, _, name, directive in declarations:
                if file == header.name:
                    directives.setdefault(name.removeprefix("spikeguard::"), []).append(directive)
            if not directives:
                continue
            text = heading(header.name) + f"Include `<spikeguard/{header.name}>`, "
            text += f"and link `spikeguard::{library}`.\n\n"
            for name, overloads in directives.items():
                text += f".. _{header.stem}-{name}:\n\n"
                text += heading(name, "-") + "".join(f".. {each}\n\n" for each in overloads)
            write(folder / f"{header.stem}.rst", text)
            pages.append(header.stem)
            links = ", ".join(f":ref:`{header.stem}-{name}`" for name in directives)
            index += f"   * - :doc:`{header.stem}`\n     - {links}\n"
        index += "\n"
    write(folder / "index.rst", index + contents(sorted(pages)))


def python_page(module, name):
    thing, full_name = getattr(module, name), f"{module.__name__}.{name}"
    public_names.add(("py", full_name))
    text = heading(name) + f".. currentmodule:: {module.__name__}\n\n"
    if not inspect.isclass(thing):
        return f"{text}.. auto{'function' if callable(thing) else 'data'}:: {full_name}\n"
    members = [*vars(thing), *inspect.get_annotations(thing)]
    public_names.update(("py", f"{full_name}.{each}") for each in members if each[0] != "_")
    bases = "   :show-inheritance:\n" if thing.__base__.__module__ == "spikeguard._errors" else ""
    return f"{text}.. autoclass:: {full_name}\n   :members:\n   :undoc-members:\n{bases}"


def options_page():
    text = heading("Keyword options") + f".. automodule:: {OPTIONS}\n\n"
    source = ast.parse(inspect.getsource(importlib.import_module(OPTIONS)))
    for group in reversed([node for node in source.body if isinstance(node, ast.ClassDef)]):
        keys = [node.target.id for node in group.body if isinstance(node, ast.AnnAssign)]
        public_names.update(("py", f"{OPTIONS}.{group.name}.{key}") for key in keys)
        text += f".. autoclass:: {group.name}()\n   :members: {', '.join(keys)}\n\n"
    return text


def write_python(folder):
    index, pages = heading("Python reference"), []
    for module in map(importlib.import_module, MODULES):
        index += heading(module.__name__, "-") + f".. automodule:: {module.__name__}\n\n"
        index += ".. autosummary::\n   :nosignatures:\n\n"
        for name in module.__all__:
            page = f"{module.__name__}.{name}"
            write(folder / f"{page}.rst", python_page(module, name))
            pages.append(f"{page.removeprefix('spikeguard.')} <{page}>")
            index += f"   {name}\n"
        index += "\n"
    write(folder / "options.rst", options_page())
    write(folder / "index.rst", index + contents(["options", *pages]))


def write_reference(app):
    xml = app.srcdir.parent / "xml"
    app.config.breathe_projects = {"spikeguard": str(xml)}
    run_doxygen(xml)
    write_cpp(app.srcdir / "reference/cpp", xml)
    with mock(app.config.autodoc_mock_imports):
        # Sphinx's stand-ins lack the operator of a type alias such as `Tensor | float`.
        stand_in = type(importlib.import_module("torch").Tensor).__base__
        stand_in.__or__ = stand_in.__ror__ = lambda self, other: self
        write_python(app.srcdir / "reference/python")
    indexes = toctree(["reference/python/index", "reference/cpp/index"], ":maxdepth: 1")
    page = app.srcdir / "reference.md"
    # The links to the generated pages take the place of a comment, which a viewer does not show.
    page.write_text(page.read_text("utf-8").replace("<!-- generated pages -->", indexes), "utf-8")


def check_names(app, env):
    found = {(name, each[0]) for name in ("cpp", "py") for each in env.domains[name].get_objects()}
    for _, name in sorted(public_names - found):
        logging.getLogger(__name__).warning("%s is public, but is not in the reference", name)


def setup(app):
    app.setup_extension("manual")
    app.connect("builder-inited", write_reference)
    app.connect("env-check-consistency", check_names)
