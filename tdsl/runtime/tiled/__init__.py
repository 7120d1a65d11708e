"""Tensors as a modeled device stores them."""
