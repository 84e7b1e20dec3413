"""Learners, which fit the predictor of one ensemble member, and the training sets that they take."""
