"""The prep stage: splits, mined negatives and data checks."""
