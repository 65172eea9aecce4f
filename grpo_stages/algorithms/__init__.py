"""The maths of training and evaluation. These modules read and write no files."""
