"""The kernel families, a folder each: variants, and their Metal templates."""
