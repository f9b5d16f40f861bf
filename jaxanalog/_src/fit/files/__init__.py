"""Reading the files that device labs write."""
