"""Frozen values that say what happened in a microbatch. Their tensors have no graph, and nobody changes them."""
