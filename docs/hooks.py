"""MkDocs hooks that add the front page (README.md) and the API reference to the manual.

The reference lists `latewood.__all__`, then the result types: the other latewood classes that public functions, methods
and attributes return. Griffe finds their definitions in the source, so no module path is written here.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import latewood

PROJECT_DIRECTORY = Path(__file__).parent.parent
Definition = griffe.Object | griffe.Alias
# Matches the class members that the reference omits: private ones, and those that only latewood's own modules use.
HIDDEN_MEMBER_PATTERN = "^(_.*|build_tables|render_charts|encoder|merged_members|unseen_key_counter)$"


def iter_returned_classes(definition: Definition, package: griffe.Module) -> Iterator[griffe.Class]:
    """Yield the latewood classes in the return annotation of a function, or of a class's documented public members."""
    if definition.is_class:
        for name, member in definition.all_members.items():
            if not re.match(HIDDEN_MEMBER_PATTERN, name) and member.docstring:
                yield from iter_returned_classes(member, package)
        return
    annotation = definition.annotation
    if not isinstance(annotation, griffe.Expr):
        return
    for part in annotation.iterate(flat=True):
        if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("latewood."):
            target = package.modules_collection[part.canonical_path]
            if target.is_class and not target.name.startswith("_"):
                yield target.final_target if target.is_alias else target


def format_directive(path: str, shows_full_path: bool = True) -> str:
    """Return the mkdocstrings directive that documents the object at the dotted `path`."""
    options = {"filters": [f"!{HIDDEN_MEMBER_PATTERN}"], "show_root_full_path": shows_full_path}
    return f"::: {path}\n    options: {json.dumps(options)}"


def build_api_reference() -> str:
    """Return the Markdown of the reference page, with one mkdocstrings directive per object."""
    package = griffe.load("latewood", search_paths=[PROJECT_DIRECTORY / "src"])
    exports = [package[name] for name in sorted(latewood.__all__)]
    public_paths = {export.canonical_path for export in exports}
    result_types = {
        result_type.path: result_type.name
        for export in exports
        for result_type in iter_returned_classes(export, package)
        if result_type.path not in public_paths
    }
    blocks = ["# Python API", "## Functions"]
    blocks += [format_directive(export.path) for export in exports if not export.is_class]
    blocks.append("## Classes")
    blocks += [format_directive(export.path) for export in exports if export.is_class]
    blocks += ["## Result types", "The functions and classes above return these types. You do not need to import them."]
    for path in sorted(result_types, key=result_types.__getitem__):
        blocks.append(format_directive(path, shows_full_path=False))
    return "\n\n".join(blocks)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the generated pages, and the examples that the manual links to."""
    readme = (PROJECT_DIRECTORY / "README.md").read_text("utf-8")
    front_page = readme.replace("](docs/", "](").replace('src="docs/', 'src="')
    files.append(File.generated(config, "index.md", content=front_page))
    files.append(File.generated(config, "api.md", content=build_api_reference()))
    for path in (PROJECT_DIRECTORY / "examples").glob("*.*"):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point the links that leave docs/ at the copies that `on_files` adds."""
    return markdown.replace("](../README.md", "](index.md").replace("](../examples/", "](examples/")
