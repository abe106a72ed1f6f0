"""A Sphinx extension that copies docs/ into the build's source folder, and adds the navigation.

The pages are written for a repository viewer, so they link to files outside docs/. Each such file
becomes a page under source/, and the link leads there. MyST reports a link to nothing.
"""

import os
import re
import shutil
from pathlib import Path

from pygments.lexers import find_lexer_class_for_filename

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
IMAGES = {".png", ".jpg", ".svg", ".gif"}
# Code comes first, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(r"(`+).+?\1|\]\((?!\w+:)(?P<path>[^)#\s]+)", re.DOTALL)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def toctree(pages, *options):
    return "\n".join(["\n```{toctree}", *options, "", *pages, "```\n"])


def listing(file):
    """A page that shows a source file, or the names in a folder."""
    title = f"# {file.relative_to(ROOT)}\n\n"
    if file.is_dir():
        names = sorted(each.name for each in file.iterdir() if each.name != "__pycache__")
        return title + "".join(f"- `{name}`\n" for name in names)
    lexer = find_lexer_class_for_filename(file.name)
    language = lexer.aliases[0] if lexer else "text"
    return f"{title}``````````{language}\n{file.read_text('utf-8')}\n``````````\n"


def copy(file, pages, copied):
    """Copies a file and all that it links to into the folder `pages`, and returns its new path."""
    if file in copied:
        return copied[file]
    is_image, is_markdown = file.suffix in IMAGES, file.suffix == ".md"
    in_manual = file.is_relative_to(DOCS) and (is_image or is_markdown)
    name = file.relative_to(DOCS) if in_manual else Path("source", file.relative_to(ROOT))
    page = copied[file] = pages / (name if is_image or is_markdown else f"{name}.md")

    def redirect(match):
        target = Path(os.path.normpath(file.parent / (match["path"] or "")))
        if not (match["path"] and target.exists() and target.is_relative_to(ROOT)):
            return match[0]
        return "](" + os.path.relpath(copy(target, pages, copied), page.parent)

    if is_image:
        page.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, page)
        return page
    text = CODE_OR_LINK.sub(redirect, file.read_text("utf-8")) if is_markdown else listing(file)
    write(page, text if in_manual else f"---\norphan: true\nnosearch: true\n---\n{text}")
    return page


def copy_manual(app):
    copied = {}
    files = [copy(file, app.srcdir, copied) for file in sorted(DOCS.rglob("*.md"))]
    names = [str(file.relative_to(app.srcdir).with_suffix("")) for file in files]
    listed = {"index"}.union(*app.config.navigation.values())
    sections = app.config.navigation | {"More": [name for name in names if name not in listed]}
    for caption, pages in sections.items():
        if pages:
            write(app.srcdir / "index.md", toctree(pages, ":hidden:", f":caption: {caption}"))


def setup(app):
    app.add_config_value("navigation", {}, "env")
    app.connect("builder-inited", copy_manual)
