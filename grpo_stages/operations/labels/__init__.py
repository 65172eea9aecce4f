"""Labels from people: writing a sheet of rollouts for them, and taking it back."""
