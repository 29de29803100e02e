"""The eval stage: metrics, intervals and the report."""
