"""What runs inside the sandbox. It is a top-level package there, and uses only the standard library."""
