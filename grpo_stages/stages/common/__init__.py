"""Code that several stages share, such as sampling groups and judging them."""
