"""Likelihoods that are Gaussian once each entry has a latent of its own."""
