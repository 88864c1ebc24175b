"""Array namespaces, linear algebra primitives, and their bridge to PyTensor."""
