"""Sphinx's settings for the site. Run scripts/docs to build it."""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parents[1] / "python")]

project = html_title = "spikeguard"
extensions = ["myst_parser", "breathe", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
extensions += ["manual", "reference"]  # The two files beside this one.

# The sidebar. A page of docs/ that is not named here is listed at its end.
navigation = {
    "Guides": [
        "guides/old-log",
        "guides/watch",
        "guides/switch-on",
        "guides/recover",
        "guides/read-the-report",
        "guides/tune",
        "guides/find-a-nan",
    ],
    "In your program": ["install", "python", "frameworks", "libtorch", "trainer", "slurm", "gpu"],
    "What the guard does": [
        "policy",
        "recovery",
        "options",
        "restore-points",
        "detector",
        "debugging",
    ],
    "The command": ["commands", "logs", "tuning"],
    "Reference": ["reference", "glossary"],
    "File formats": [
        "formats/run-folder",
        "formats/excluded-batches",
        "formats/metrics",
        "formats/options-file",
        "formats/checkpoint",
        "formats/detector-state",
    ],
    "The project": ["performance", "design", "contributing"],
}

html_theme = "furo"
html_static_path = [str(HERE / "static")]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_domain_indices = False
html_show_search_summary = False  # A browser does not let a page on disk fetch another.
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 90
smartquotes = False  # They would turn the "--" of a flag into a dash.

myst_heading_anchors = 6
highlight_language = "none"
# An excerpt with "..." in it is no whole program, and is then shown without colours.
suppress_warnings = ["misc.highlighting_failure"]

# The package is imported with stand-ins for these, so nothing has to be compiled or installed.
autodoc_mock_imports = ["spikeguard._engine", "numpy", "torch", "lightning", "transformers"]
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autosummary_generate = False
add_module_names = False
python_use_unqualified_type_names = True
default_role = "literal"

breathe_default_project = "spikeguard"
breathe_show_include = False
breathe_domain_by_extension = {"hpp": "cpp"}
