"""The variants of ops on sets of voxels."""
