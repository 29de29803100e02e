"""The sdg stage: questions for passages."""
