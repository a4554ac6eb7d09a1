"""The callback, the mixin, and how they reach a trainer."""
