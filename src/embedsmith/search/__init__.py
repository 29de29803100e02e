"""Exact dense search, stored vectors and lexical search."""
