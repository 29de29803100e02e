"""A small embedder learns from a larger one."""
