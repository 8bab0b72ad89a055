"""The inputs at which an op is checked: signatures, values and saved failures."""
