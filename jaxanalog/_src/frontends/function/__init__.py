"""The front end of plain functions: `ja.convert`, and the parameters that it returns."""
