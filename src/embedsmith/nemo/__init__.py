"""NVIDIA's configs and keys, translated to ours. Nothing below this package knows a `_target_`."""
