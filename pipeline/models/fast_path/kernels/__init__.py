"""The kernels that compute attention for a block of a prefix tree's queries."""
