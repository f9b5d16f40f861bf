"""One layer's tiles as they are read: their scales, ranges, weight noise and programming."""
