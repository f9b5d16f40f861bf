"""Cost tables from the literature."""

from jaxanalog.costs._table import Table

isaac = Table(
    source="ISAAC at 32 nm, from Table I of Shafiee et al., ISCA (2016)",
    read_energy="19.7 pJ",  # Registers and sample-and-hold: 1.48 mW.
    cell_energy="1.95 fJ",  # 2.4 mW.
    dac_energy="0.417 pJ",  # 4 mW.
    adc_energy="1.67 pJ",  # 16 mW.
    operation_energy="0.021 pJ",  # Shift-and-add: 0.2 mW.
    read_time="106.7 ns",
    adc_time="0 ns",  # A conversion overlaps the next read.
    tile_area="394 um2",  # Registers, sample-and-hold and shift-and-add: 3,150 um2.
    cell_area="0.00153 um2",  # 200 um2.
    dac_area="0.166 um2",  # 170 um2.
    adc_area="9.38 um2",  # 9,600 um2.
    dac_bits=1,
    adc_bits=8,
)
"""A design for inference on resistive memory, with one-bit inputs and two-bit cells.

Each figure is the power or the area of one of its units, which has 8 arrays of 128 by 128, shared
out over its lines and over the 106.7 ns in which an ADC converts 128 columns at 1.2 GS/s. It has no
entries for pulses or for digital products.

The converters, the shift-and-add and the arrays' power agree with other simulators' copies of the
table. `read_energy`, `tile_area` and `cell_area` are unchecked: see the paper before quoting them.
"""
