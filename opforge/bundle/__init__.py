"""Building ahead of time: which variants, the modules that they load, and compiling those."""
