"""For each op, from the arrays and options of a `Runtime` call to its problem."""
