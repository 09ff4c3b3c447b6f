"""The objects that users hold. Their public names are exported by `opforge` itself."""
