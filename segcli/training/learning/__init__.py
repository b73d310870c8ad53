"""What changes the weights: objectives, optimisers and the final calibration."""
