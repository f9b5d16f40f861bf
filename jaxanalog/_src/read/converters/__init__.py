"""Reading tiles through their converters and noise."""
