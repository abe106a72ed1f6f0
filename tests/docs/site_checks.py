"""The site opens from disk, and its build fails on what it should. `scripts/test docs` runs this.

The file is not named test_*, so that the python suite, which has no site, leaves it out.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / ".build/site"


@pytest.fixture(scope="module")
def pages():
    found = {path: path.read_text() for path in SITE.rglob("*.html")}
    assert found, "scripts/docs builds the site"
    return found


def test_every_link_of_the_built_site_has_its_target(pages):
    broken = []
    for page, html in pages.items():
        for link in set(re.findall(r'<\w+ [^>]*\b(?:href|src)="(?!https?:|#")([^"]+)"', html)):
            path, _, anchor = unquote(link).partition("#")
            target = (page.parent / path.partition("?")[0]).resolve() if path else page
            if not target.is_file() or (anchor and f'id="{anchor}"' not in pages[target]):
                broken.append((page.name, link))
    assert broken == []


def test_the_site_loads_nothing_from_the_network(pages):
    remote = r"""(?:\ssrc=|<link [^>]*href=|url\(|@import )["']?(?:https?:)?//"""
    texts = pages | {path: path.read_text() for path in SITE.rglob("*.css")}
    assert [path for path, text in texts.items() if re.search(remote, text)] == []


FAULTS = {
    "docs/slurm.md": """
[a](no-such-page.md), [b](install.md#no-such-heading), [c](#no-such-heading-here),
[d](../examples/no_such_file.cpp) and ![e](no-such-image.png)
""",
    "mpi/include/spikeguard/mpi.hpp": """
namespace spikeguard {
/// \\cond
struct HiddenType {};
/// \\endcond
}  // namespace spikeguard
""",
    "python/spikeguard/transformers/__init__.py": '''
class Shown:
    def hidden_method(self):
        """:meta private:"""


__all__ += ["Shown"]
''',
}


@pytest.fixture(scope="module")
def faulty_build(tmp_path_factory):
    """Builds a copy of the checkout that has all of those faults."""
    copy = tmp_path_factory.mktemp("faulty")
    for folder in ("docs", "scripts", "python", "engine", "mpi", "torch_adapter"):
        shutil.copytree(ROOT / folder, copy / folder)
    # The build is quicker without the manual's text.
    for page in (copy / "docs").rglob("*.md"):
        page.write_text("# Title\n\n<!-- generated pages -->\n")
    for file, fault in FAULTS.items():
        with (copy / file).open("a") as end:
            end.write(fault)
    tools = f".env/docs-{os.environ['SPIKEGUARD_ROUTE']}"
    (copy / ".env").mkdir()
    (copy / tools).symlink_to(ROOT / tools)
    built = subprocess.run([copy / "scripts/docs"], capture_output=True, text=True, timeout=300)
    assert not (copy / ".build/site").exists()
    return built


@pytest.mark.parametrize(
    "name",
    [
        "no-such-page",
        "'no-such-heading'",
        "no-such-heading-here",
        "no_such_file.cpp",
        "no-such-image.png",
        "spikeguard::HiddenType is public",
        "Shown.hidden_method is public",
    ],
)
def test_the_build_fails_and_names_the_fault(faulty_build, name):
    assert faulty_build.returncode == 1
    assert name in faulty_build.stderr
