"""Find a program's steps, record its calls, and time it with and without plans."""
