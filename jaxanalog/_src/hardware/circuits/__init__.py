"""A crossbar as a circuit, with the resistance of its wires."""
