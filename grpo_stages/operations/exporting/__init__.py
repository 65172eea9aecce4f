"""Writing a run's models as Hugging Face folders."""
