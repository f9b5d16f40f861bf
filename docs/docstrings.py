"""Prepares the docstrings for the manual's API pages."""

import re

import griffe

from jaxanalog import presets


class Doctests(griffe.Extension):
    """Shows the docstrings' examples as code. Markdown would take `>>>` for a quote."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?m)^>>> .*(\n.+)*", "```\n\\g<0>\n```", obj.docstring.value
            )


class Presets(griffe.Extension):
    """Shows each preset's description, which it gets at import and griffe would not see."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        if attr.name in presets.__all__ and attr.path.endswith(f".presets.{attr.name}"):
            attr.docstring = griffe.Docstring(getattr(presets, attr.name).__doc__, parent=attr)
