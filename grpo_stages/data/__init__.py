"""Prompt sets: reading them, generating them, and turning them into token ids."""
