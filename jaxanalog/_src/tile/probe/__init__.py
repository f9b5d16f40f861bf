"""Looking inside trained devices, and working on them by hand."""
