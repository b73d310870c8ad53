"""Training on the features of a frozen encoder, which are computed once."""
