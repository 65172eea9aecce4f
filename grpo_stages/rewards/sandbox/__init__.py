"""Running code that the policy wrote, inside bubblewrap."""
