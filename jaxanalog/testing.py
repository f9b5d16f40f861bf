"""The contract that every device and algorithm keeps. Run it on a device of your own.

Each check raises an `AssertionError` that names what failed, and needs no test framework.
"""

from jaxanalog._src.tile.contract import check_algorithm, check_device

__all__ = ["check_algorithm", "check_device"]
