"""A crossbar as a circuit, with the resistance of its wires. Units are siemens, ohms and volts.

Each row is driven through one wire segment at the first column's side. Each column is held at 0 V
through one segment past the last row, where its current is read. The other ends are open. This is
the geometry of Joksas and Mehonic, SoftwareX 12, 100617 (2020). `ja.Wires` puts it on tiles.
"""

from jaxanalog._src.hardware.circuits.solvers import (
    ConvergenceError,
    Solution,
    effective_conductance,
    solve,
)

__all__ = ["ConvergenceError", "Solution", "effective_conductance", "solve"]
