"""Reading the files that device labs write. `layouts` lists the layouts that are known."""
