"""The physics: pulsed devices, programmed memories, and arrays as circuits."""
