"""The kernels of a lookup, from checking its ids to updating its rows."""
