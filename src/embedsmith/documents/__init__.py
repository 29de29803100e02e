"""Reading documents and cutting them into passages."""
