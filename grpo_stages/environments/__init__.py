"""Tools and environments, and the turns of a conversation with them."""
