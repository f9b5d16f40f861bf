"""Cost tables from the literature."""

from jaxanalog._src.analysis.costs.cost_table import Table

isaac = Table(
    source="ISAAC at 32 nm, from Table I of Shafiee et al., ISCA (2016)",
    # A unit's registers and sample-and-hold take 1.48 mW and 2,910 um2, and its shift-and-add 240
    # um2. Twelve units share 40.9 mW and 215,000 um2, for eDRAM, a bus, a router and some logic.
    read_energy="61.1 pJ",
    tile_area="2633 um2",
    cell_energy="1.83 fJ",  # 2.4 mW.
    dac_energy="0.391 pJ",  # 4 mW.
    adc_energy="1.5625 pJ",  # 16 mW.
    operation_energy="0.0195 pJ",  # Shift-and-add: 0.2 mW.
    read_time="100 ns",
    adc_time="0 ns",  # A conversion overlaps the next read.
    cell_area="0.00153 um2",  # 200 um2.
    dac_area="0.166 um2",  # 170 um2.
    adc_area="9.375 um2",  # 9,600 um2.
    dac_bits=1,
    adc_bits=8,
)
"""A design for inference on resistive memory, with one-bit inputs and two-bit cells.

One of its tiles has 12 units, each with 8 arrays of 128 by 128. Each figure is a part's power or
area, shared out over its arrays or lines, and over the cycle of 100 ns. So 96 arrays at work take
that tile's 330 mW and 0.372 mm2. There are no entries for pulses or for digital products.

The figures agree with a public transcription of the table. The paper itself was not opened.
"""
