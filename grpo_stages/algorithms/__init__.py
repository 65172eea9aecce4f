"""The maths: numbers in, numbers out, no I/O."""
