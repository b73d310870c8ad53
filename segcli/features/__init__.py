"""A frozen encoder's features, and the small classifier that learns from them in seconds."""
