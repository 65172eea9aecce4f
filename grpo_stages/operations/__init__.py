"""What a user does to a run: check, open, fork, export, audit and grade."""
