"""What a stage is, and one file for each stage."""
