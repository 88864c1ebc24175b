"""A fit as an ArviZ `DataTree`, and that tree as a netCDF file."""
