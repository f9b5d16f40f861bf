"""What can be done with one matrix, without a framework."""
