"""The message for a feature whose optional libraries are not installed."""

import importlib.util


class MissingExtraError(ImportError):
    """A library of one of the package's extras is not installed."""


def require(feature: str, extra: str, *modules: str) -> None:
    """Refuse a feature unless these modules can be imported. `extra` installs them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f"{feature} needs {module}, which is not installed; in jaxanalog's folder, run:"
                f' pip install ".[{extra}]"'
            )
