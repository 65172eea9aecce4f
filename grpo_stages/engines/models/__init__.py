"""Loading Hugging Face models, and computing log-probs and values with them."""
